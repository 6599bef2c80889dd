"""Long lists and dicts, which native code reads."""

import argparse
import collections
import dataclasses
import datetime
import enum
import gc
import multiprocessing
import random
import socket
import sys
import tracemalloc
import typing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fingerprints import digest, script

from potluck._fingerprint import Tables, fingerprint
from potluck._objects.search import held_generators
from potluck._samples.compare import sample_digest

LENGTH = 300


class Plain:
    def __init__(self, x):
        self.name, self.x = "row", x


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x


class SlottedWithDict(Slotted):
    def __init__(self, x):
        self.x, self.y = 0, x


@dataclasses.dataclass(frozen=True)
class WithDefault:
    x: object = 0


class Named(typing.NamedTuple):
    x: object


class Listed(list):
    pass


class Shadowed:
    """Looking up `x` does not give what the instance holds."""

    x = property(lambda self: 0)

    def __init__(self, x):
        vars(self)["x"] = x


class Declared:
    def __init__(self, x):
        self.x, self.noise = x, random.random()

    def __potluck_fingerprint__(self):
        return self.x


def with_extra_attribute(x):
    row = Plain(0)
    if x:
        row.extra = x
    return row


def nested(x, depth=20):
    return Plain([nested(x, depth - 1)]) if depth else x


def circular(x):
    row = Plain(x)
    row.itself = [row]
    return row


Colour = enum.Enum("Colour", "RED GREEN BLUE", start=0)
ROWS = {
    **{kind.__name__: kind for kind in (Plain, Slotted, SlottedWithDict, WithDefault, Named)},
    **{kind.__name__: kind for kind in (Shadowed, Declared, Colour, float, str, np.int16)},
    **{kind.__name__: kind for kind in (with_extra_attribute, nested, circular)},
    "namespace": lambda x: SimpleNamespace(x=x),
    "list subclass": lambda x: Listed([x]),
    "dict": lambda x: {"boxes": [{"x": x}]},
    "ordered dict": lambda x: collections.OrderedDict(x=x),
    "set": lambda x: Plain({x}),
    "date": lambda x: datetime.date(2000, 1, 1 + x),
    "time": lambda x: datetime.datetime(2000, 1, 1, microsecond=x // 2, fold=x % 2),
    "arguments": lambda x: argparse.Namespace(x=x),
    "path": lambda x: Path(f"/data/{x}"),
    "array": lambda x: Plain(np.array([[0, x]])),
    "array's shape": lambda x: np.zeros((x, 0)),
    "array's type": lambda x: np.zeros(1, ["<i4", "<f4", ">i4"][x]),
    "strided array": lambda x: np.array([[0, 7], [x, 7]])[:, 0],
    "tensor": lambda x: (torch.tensor([[0, x]]), 0),
    "tensor's shape": lambda x: torch.zeros(x, 0),
    "tensor's type": lambda x: torch.zeros(1, dtype=[torch.int16, torch.half, torch.bfloat16][x]),
    "strided tensor": lambda x: torch.tensor([[0, 7], [x, 7]])[:, 0],
    "complex tensor": lambda x: torch.tensor(x * 1j).conj(),
    "sparse tensor": lambda x: torch.tensor([1, x]).to_sparse(),
    "large integer": lambda x: 2**80 + x,
    "long text": lambda x: f"{'a' * 2000}{x}",
    "surrogate": lambda x: f"\udc80{x}",
    "function": lambda x: lambda: x,
}
TABLES = {
    "list": list,
    "tuple": tuple,
    "dict": lambda rows: dict(enumerate(rows)),
    "list subclass": Listed,
    "deque": collections.deque,
}


@pytest.mark.parametrize("make", ROWS.values(), ids=ROWS)
def test_any_one_row_counts(make):
    def table(place, x):
        return [make(x if at == place else 0) for at in range(40)]

    assert digest(table(20, 1)) == digest(table(20, 1))
    changes = [(0, 0), (0, 1), (20, 1), (20, 2), (39, 1)]
    assert len({digest(table(*change)) for change in changes}) == len(changes)


@pytest.mark.parametrize("container", TABLES.values(), ids=TABLES)
def test_the_order_and_the_last_row_count(container):
    orders = [range(LENGTH), reversed(range(LENGTH)), [*range(LENGTH - 1), 0], range(LENGTH - 1)]
    assert len({digest(container(map(Plain, order))) for order in orders}) == len(orders)


def test_the_code_of_a_row_counts():
    source = "class Row:\n def f(self): return X\ndataset = [Row() for _ in range(300)]"
    assert digest(script(source, X=1)) == digest(script(source, X=1)) != digest(script(source, X=2))


def test_asking_a_row_for_its_dict_changes_nothing():
    rows = [Plain(x) for x in range(LENGTH)]
    before = digest(rows)
    vars(rows[7])
    assert digest(rows) == before


def test_rows_may_refer_to_their_dataset():
    def dataset(size):
        whole = Plain(size)
        whole.rows = [Plain(whole) for _ in range(LENGTH)]
        return whole

    assert digest(dataset(1)) == digest(dataset(1)) != digest(dataset(2))


def test_an_opaque_row_is_named():
    with socket.socket() as client:
        rows = [*range(LENGTH), client]
        assert fingerprint(rows).opaque.startswith("dataset[300] is a socket.socket")


@pytest.mark.parametrize("make", [Plain, Slotted, WithDefault, Named, ROWS["dict"]])
def test_no_python_code_runs_and_no_memory_stays_for_a_row(make):
    rows = [make(x) for x in range(50_000)]
    fingerprint(rows[:LENGTH])
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        fingerprint(rows)
    finally:
        sys.setprofile(None)
    assert len(calls) < len(rows)

    rows = [make(x) for x in range(50_000)]
    tracemalloc.start()
    try:
        fingerprint(rows)
        gc.collect()
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # Python 3.10 makes an instance's dict at once, and later versions when it is asked for.
    assert kept < 4 * len(rows)


def private_bytes():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Private_Dirty"))


def _growth_by_search(table, answer):
    before = private_bytes()
    held_generators(Plain(table))
    answer.send(private_bytes() - before)


@pytest.mark.parametrize(
    "container",
    [*TABLES.values(), set, lambda rows: np.array(rows, object)],
    ids=[*TABLES, "set", "array"],
)
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_forked_worker_searches_a_table_without_copying_it(container):
    table = container([f"{n:0400d}" for n in range(100_000)])
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_growth_by_search, args=(table, sender))
    gc.freeze()  # A worker does this too.
    worker.start()
    gc.unfreeze()
    sender.close()
    assert receiver.recv() < 20 << 20
    worker.join()


def test_a_long_table_that_is_remembered_still_shows_every_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    rows = [(f"images/{index}.jpg", 1) for index in range(20_000)]
    dataset, tables, seen = SimpleNamespace(rows=rows), Tables(), set()
    changes = [
        lambda: None,
        lambda: rows.__setitem__(7, ("images/7.jpg", 1.0)),
        rows.reverse,
        rows.pop,
        lambda: setattr(dataset, "rows", tuple(rows)),
        lambda: setattr(dataset, "rows", [*rows, ("labels", [1])]),
        lambda: dataset.rows[-1][1].append(2),
    ]
    for change in changes:
        change()
        seen.add(fresh := digest(dataset))
        assert [fingerprint(dataset, tables=tables).digest for _ in range(2)] == [fresh] * 2
    assert len(seen) == len(changes)


def test_a_samples_digest_does_not_depend_on_where_its_rows_lie():
    owned = np.zeros(2)
    tables = [
        [owned] * LENGTH,
        [np.zeros(2) for _ in range(LENGTH)],
        [np.frombuffer(bytes(16)) for _ in range(LENGTH)],
    ]
    assert len(set(map(sample_digest, tables))) == 1
    assert sample_digest([*tables[0][1:], owned + 1]) != sample_digest(tables[0])
