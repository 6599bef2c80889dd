"""The fingerprint of plain Python: values, code, handles and opaque things."""

import collections
import copy
import mmap
import multiprocessing
import random
import socket
import sys
import threading
import weakref
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from fingerprints import digest, script

from potluck._fingerprint import fingerprint
from potluck._samples.compare import sample_digest


def test_values_that_differ_have_different_digests():
    grid = np.arange(6).reshape(2, 3)
    values = [
        *(None, 0, 1, True, 1.0, 0.0, -0.0, 1j, 2**70, 2**71, "1", b"1", "\udc80", "\udc81"),
        *([], (), {}, set(), frozenset(), [[]], [1, 2], [2, 1], ["ab", "c"], ["a", "bc"]),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, {1}, {2}, range(3), slice(3), bytearray(b"1")),
        *(collections.deque([1]), collections.deque([2]), collections.OrderedDict(a=1)),
        *(collections.defaultdict(int), collections.defaultdict(list), Path("/a"), "/a"),
        *(np.int64(1), np.int32(1), np.float32(1), grid, grid.T, grid.reshape(3, 2), grid + 1),
        *(grid.astype(np.uint64), np.array(["a"]), np.array(["b"]), np.array([{}]), np.array(1)),
        *(np.ma.array([1], mask=[0]), np.ma.array([1], mask=[1]), np.array([1], "M8[s]")),
        *(np.sin, np.cos, np.mean, np.sum, min, max, int, float, str.upper, str.lower),
        *("a".join, "b".join, random.Random(), np.random.default_rng(), random.random),
        *(SimpleNamespace(a=1), SimpleNamespace(b=1), np.zeros(1, "i1,f8"), np.ones(1, "i1,f8")),
    ]
    assert len({digest(value) for value in values}) == len(values)


def test_identity_and_memory_layout_do_not_count():
    shared = SimpleNamespace(name="".join(["a", "b"]))
    assert digest([shared, shared]) == digest([SimpleNamespace(name="ab"), copy.copy(shared)])
    assert digest({0, 8, 16}) == digest({16, 8, 0})
    grid = np.arange(12).reshape(3, 4)
    assert digest(grid) == digest(np.asfortranarray(grid))
    assert digest(grid[:, ::2]) == digest(grid[:, ::2].copy())


def test_one_change_in_long_data_counts():
    rows = [(f"/data/{index}.jpg", index) for index in range(50_000)]
    array = np.zeros(40_000_000, np.uint8)
    before = digest(rows), digest(array)
    rows[30_000] = ("/data/other.jpg", 30_000)
    array[-1] = 1
    assert digest(rows) != before[0]
    assert digest(array) != before[1]


def test_cycles_and_deep_nesting():
    def ring(label):
        first = [label]
        first.append({"next": SimpleNamespace(first=first), "again": first})
        return first

    def tower(value):
        for _ in range(20_000):
            value = [value]
        return value

    assert digest(ring(1)) == digest(ring(1)) != digest(ring(2))
    assert digest(tower(1)) == digest(tower(1)) != digest(tower(2))


USES_X = {
    "global": "dataset = lambda: X",
    "code": "dataset = eval(f'lambda: {X}')",
    "default": "dataset = lambda x=X: x",
    "keyword default": "dataset = lambda *, x=X: x",
    "closure": "dataset = (lambda x: lambda: x)(X)",
    "comprehension": "dataset = lambda: [X for _ in 'ab']",
    "helper": "def helper(): return X\ndataset = lambda: helper()",
    "partial": "import functools\ndataset = functools.partial(pow, X)",
    "cached": "import functools\ndataset = functools.lru_cache(lambda: X)",
    "decorated": "import contextlib\ndataset = contextlib.contextmanager(lambda: X)",
    "class attribute": "class A: x = X\ndataset = A()",
    "base class": "class A:\n def f(self): return X\nclass B(A): pass\ndataset = B()",
    "property": "class A: x = property(lambda self: X)\ndataset = A()",
    "static method": "class A: f = staticmethod(lambda: X)\ndataset = A()",
    "slot": "class A: __slots__ = ('x', 'unset')\ndataset = A(); dataset.x = X",
    "bound method": "class A:\n def f(self): pass\na = A(); a.x = X\ndataset = a.f",
    "method of a global": "class A:\n def f(s): return s.x\na = A(); a.x = X\n"
    "dataset = lambda: a.f()",
    "property of a global": "class A: y = property(lambda s: s.x)\na = A(); a.x = X\n"
    "dataset = lambda: a.y",
    "dropped by getstate": "class A:\n def __getstate__(s): return {}\n"
    "dataset = A(); dataset.x = X",
    "list subclass": "class A(list): pass\ndataset = A(); dataset.x = X",
    "str subclass": "class A(str): pass\ndataset = A(X)",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass A: x: int\ndataset = A(X)",
    "named tuple": "import typing\nclass A(typing.NamedTuple): x: int\ndataset = A(X)",
    "enum": "import enum\nclass A(enum.Enum): P = 1; Q = 2\ndataset = A(X)",
    "abstract": "import abc, typing\nclass A(abc.ABC, typing.Generic[typing.AnyStr]): x = X\n"
    "dataset = A()",
    "pattern": "import re\ndataset = re.compile('a' * X)",
    "item getter": "import operator\ndataset = operator.itemgetter(X)",
    "function attribute": "def dataset(): pass\ndataset.x = X",
}


@pytest.mark.parametrize("source", USES_X.values(), ids=USES_X)
def test_code_covers_what_it_uses_and_no_more(source):
    first = digest(script(source, X=1, LEARNING_RATE=0.1))
    assert first == digest(script("\n\n" + source, "moved.py", X=1, LEARNING_RATE=0.2))
    assert first != digest(script(source, X=2, LEARNING_RATE=0.1))


def module(**variables):
    result = ModuleType("settings")
    vars(result).update(variables)
    return result


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (SimpleNamespace, "args.crop"),
        (module, "args.crop"),
        (dict, "args['crop']"),
        (lambda **entries: type("Config", (), entries), "args.crop"),
        (lambda **entries: SimpleNamespace(data=entries), "args.data['crop']"),
    ],
)
@pytest.mark.parametrize(
    "source", ["dataset = lambda: {}", "dataset = (lambda args: lambda: [{} for _ in 'a'])(args)"]
)
def test_only_the_settings_that_are_read_count(make, read, source):
    def run(expression, **settings):
        return digest(script(source.format(expression), args=make(**settings)))

    assert run(read, crop=1, lr=1) == run(read, crop=1, lr=2) != run(read, crop=2, lr=1)
    escapes = f"({read}, print(args))"
    assert run(escapes, crop=1, lr=1) != run(escapes, crop=1, lr=2)


def test_a_module_imported_inside_a_function_counts(monkeypatch):
    dataset = script("def dataset():\n import settings\n return settings.SIZE")
    monkeypatch.setitem(sys.modules, "settings", module(SIZE=1))
    before = digest(dataset)
    sys.modules["settings"].SIZE = 2
    assert digest(dataset) != before


@pytest.mark.parametrize("read", ["os.environ['CROP']", "os.getenv('CROP')", "environ.get('CROP')"])
def test_environment_variables_that_are_named_count(monkeypatch, read):
    dataset = script(f"import os\nfrom os import environ\ndataset = lambda: {read}")
    monkeypatch.setenv("CROP", "1")
    before = digest(dataset)
    monkeypatch.setenv("OTHER", "1")
    assert digest(dataset) == before
    monkeypatch.setenv("CROP", "2")
    assert digest(dataset) != before


def test_generators_are_neither_read_nor_advanced():
    def generators(seed):
        return [random.Random(seed), np.random.default_rng(seed), np.random.RandomState(seed)]

    first = generators(1)
    assert digest(first) == digest(generators(2))
    assert [each.random() for each in first] == [each.random() for each in generators(1)]


def test_files_count_by_path(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(bytes(8192))
    with open(tmp_path / "a") as a, open(tmp_path / "a") as again, open(tmp_path / "b") as b:
        again.read(5)
        assert digest(a) == digest(again) != digest(b)
        maps = [mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) for file in (a, again, b)]
        assert digest(maps[0]) == digest(maps[1]) != digest(maps[2])


def test_mapped_arrays_count_by_path_and_place(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(bytes(8192))
    a, b = (np.memmap(tmp_path / name, mode="r") for name in "ab")
    before, content = digest(a), sample_digest(a)
    assert before != digest(b)
    assert digest(a[:10]) != digest(a[10:20])
    np.memmap(tmp_path / "a", mode="r+")[0] = 1
    assert digest(np.memmap(tmp_path / "a", mode="r")) == before
    assert sample_digest(a) != content

    private = np.memmap(tmp_path / "a", mode="c")
    before = digest(private)
    private[1] = 1
    assert digest(private) != before


@pytest.mark.parametrize(
    "value",
    ["data", Path("data"), [("data/0.npy", 1)], np.array(["data/0"]), lambda index: f"{index}.npy"],
)
def test_relative_paths_depend_on_the_working_directory(tmp_path, monkeypatch, value):
    relative, absolute = set(), set()
    for name in "ab":
        (tmp_path / name / "data").mkdir(parents=True)
        (tmp_path / name / "0.npy").touch()
        monkeypatch.chdir(tmp_path / name)
        relative.add(digest(value))
        absolute.add(digest([tmp_path / "a" / "data", "bilinear"]))
    assert (len(relative), len(absolute)) == (2, 1)


def test_locks_and_loggers_are_ignored():
    source = """
        import logging, multiprocessing, threading
        dataset = [threading.Lock(), threading.RLock(),
                   multiprocessing.Lock(), logging.getLogger(N)]
    """
    held = script(source, N="a")
    with held[0]:
        assert digest(held) == digest(script(source, N="b"))


def test_an_opaque_part_is_named_and_the_rest_still_counts():
    with socket.socket() as client:
        dataset = SimpleNamespace(reader=SimpleNamespace(client=client), size=1)
        before = fingerprint(dataset)
        assert before.opaque == (
            "dataset.reader.client is a socket.socket, whose state cannot be read"
        )
        assert fingerprint(dataset) == before
        dataset.size = 2
        assert fingerprint(dataset).digest != before.digest


def test_shared_and_unreadable_state_is_opaque():
    with multiprocessing.Manager() as manager:
        values = [
            multiprocessing.Value("i"),
            multiprocessing.Array("i", 3),
            multiprocessing.RawValue("i"),
            np.frombuffer(multiprocessing.RawArray("d", 3)),
            mmap.mmap(-1, 10),
            manager.dict(),
            threading.Thread(),
            (number for number in range(3)),
            lambda name: globals()[name],
        ]
        for value in values:
            assert fingerprint({"it": value}, "collate").opaque.startswith('collate["it"] is a ')


def test_an_object_may_say_what_stands_for_it():
    class Reader:
        def __init__(self, version):
            self.version, self.rows = version, (row for row in [version])

        def __potluck_fingerprint__(self):
            return 1 / self.version

    assert digest(Reader(1)) == digest(Reader(1)) != digest(Reader(2))
    assert fingerprint(Reader(0)).opaque
    first, second = (script("dataset = lambda: reader.rows", reader=Reader(n)) for n in (1, 2))
    assert digest(first) != digest(second)


def test_strange_objects_raise_nothing():
    class Meta(type):
        def __eq__(cls, other):
            raise RuntimeError

    class Hostile(metaclass=Meta):
        def __getattribute__(self, name):
            raise RuntimeError

    class Agreeable:
        def __getattr__(self, name):
            return Agreeable()

    for value in [Hostile(), Hostile, Agreeable(), sys._getframe(), sys.stdin, weakref.proxy(Meta)]:
        assert len(fingerprint([value]).digest) == 16
