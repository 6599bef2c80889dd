"""Settings that a dataset does not hold: in caches, lazy imports and the environment."""

import builtins
import importlib
import os
import sys

import pytest
from fingerprints import digest, script, watched_fingerprint

pytestmark = pytest.mark.parametrize("audited", [False, True], ids=["unaudited", "audited"])

IMPORTS = """
import collections, contextvars, dataclasses, functools, importlib, os, sys, threading, types
"""
HIDDEN = {
    "lru_cache": "@functools.lru_cache\ndef get(): return types.SimpleNamespace()\n"
    "get().x = X\ndataset = lambda: get().x",
    "cache": "@functools.cache\ndef get(): return {}\nget()['x'] = X\ndataset = lambda: get()['x']",
    "cache with a key": "@functools.lru_cache(4)\ndef get(name): return {}\n"
    "get('a'); get('b')['x'] = X; get('a')\ndataset = lambda: get('b')['x']",
    "cached number": "box = [X]\n@functools.cache\ndef get(): return box.pop()\n"
    "get()\ndataset = lambda: get()",
    "cached class method": "class A:\n @classmethod\n @functools.cache\n"
    " def get(cls): return types.SimpleNamespace()\nA.get().x = X\ndataset = lambda: A.get().x",
    "cached property": "class A:\n x = functools.cached_property(lambda self: box.pop())\n"
    "box = [X]; dataset = A(); dataset.x",
    "singleton": "class A:\n one = None\n def __new__(cls):\n"
    "  cls.one = cls.one or super().__new__(cls)\n  return cls.one\n"
    "A().x = X\ndataset = lambda: A().x",
    "singleton by metaclass": "class M(type):\n made = {}\n"
    " def __call__(cls): return M.made.setdefault(cls, super().__call__())\n"
    "class A(metaclass=M): pass\nA().x = X\ndataset = lambda: A().x",
    "mutable default": "def get(kept={}): return kept\nget()['x'] = X\n"
    "dataset = lambda: get()['x']",
    "global set later": "def configure(value):\n global x\n x = value\n"
    "dataset = lambda: x\nconfigure(X)",
    "registry": "steps = collections.defaultdict(list); steps['train'].append(X)\n"
    "dataset = lambda split: steps[split]",
    "single dispatch": "@functools.singledispatch\ndef f(value): pass\n"
    "f.register(int)(lambda value: X)\ndataset = lambda: f(1)",
    "context variable": "x = contextvars.ContextVar('x'); x.set(X)\ndataset = lambda: x.get()",
    "thread's own": "local = threading.local(); local.x = X\ndataset = lambda: local.x",
    "computed attribute": "args = types.SimpleNamespace(crop_a=X)\n"
    "dataset = lambda kind: getattr(args, 'crop_' + kind)",
    "module's __getattr__": "m = types.ModuleType('m'); m.__getattr__ = lambda name: X\n"
    "dataset = lambda: m.x",
    "class in a function": "def dataset():\n class A: x = X\n return A.x",
}


@pytest.mark.parametrize("source", HIDDEN.values(), ids=HIDDEN)
def test_a_setting_that_code_finds_counts(source, audited):
    def run(x):
        return digest(script(IMPORTS + source, X=x), audited=audited, read=lambda it: it("a"))

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize(
    "source",
    [
        "dataset = lambda name: importlib.import_module(name).X",
        "dataset = lambda name: importlib.import_module('steps.' + name).X",
        "dataset = lambda name: __import__(name).X",
        "dataset = lambda name: sys.modules[name].X",
        "dataset = lambda name: eval(name)",
        "dataset = lambda: sys._getframe(1).f_globals['X']",
        "dataset = lambda: (lambda: 0).__globals__['X']",
        "class Base: pass\ndataset = lambda: Base.__subclasses__()[0].X",
        "import runpy\ndataset = lambda: runpy.run_path('settings.py')['X']",
    ],
)
def test_code_that_may_read_anything_is_opaque(source, audited):
    found = watched_fingerprint(script(IMPORTS + source), audited=audited)
    assert "may read anything" in found.opaque


@pytest.mark.parametrize("owner", [builtins, pytest], ids=["builtins", "a library"])
def test_a_setting_that_is_put_into_another_module_counts(monkeypatch, owner, audited):
    dataset = script(f"dataset = lambda: {'' if owner is builtins else 'owner.'}CROP", owner=owner)
    digests = set()
    for crop in (1, 2):
        monkeypatch.setattr(owner, "CROP", crop, raising=False)
        digests.add(digest(dataset, audited=audited))
    assert len(digests) == 2


@pytest.mark.parametrize(
    "source",
    [
        "get = lambda name: os.environ[name]\ndataset = lambda: get('AUG_CROP')",
        "get = lambda name: os.getenv(name, '0')\ndataset = functools.partial(get, 'AUG_CROP')",
        "dataset = lambda kind='crop': os.environ[f'AUG_{kind.upper()}']",
        "dataset = lambda: [v for k, v in os.environ.items() if k.startswith('AUG_')]",
        "NAME = 'AUG_CROP'\ndataset = lambda: os.environ.get(NAME)",
        "env = os.environ\ndataset = lambda: env['AUG_CROP']",
        "from os import getenv as read\ndataset = lambda: read('AUG_CROP')",
        "def dataset():\n from os import environ\n return environ['AUG_CROP']",
        "dataset = lambda: os.environb[b'AUG_CROP']",
        "dataset = lambda: os.path.expandvars('/data/${AUG_CROP}/train')",
        "class A:\n def __getattr__(self, name): return os.environ[name.upper()]\n"
        "env = A()\ndataset = lambda: env.aug_crop",
        "dataset = lambda: os.environ.get('AUG_CROP' if True in os.environ else 'AUG_FLIP')",
    ],
)
def test_the_environment_counts_through_helpers(monkeypatch, source, audited):
    dataset = script(IMPORTS + source)
    monkeypatch.setenv("AUG_CROP", "1")
    before = digest(dataset, audited=audited)
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "MASTER_PORT"):
        monkeypatch.setenv(name, "7")
    assert digest(dataset, audited=audited) == before
    monkeypatch.setenv("AUG_CROP", "2")
    assert digest(dataset, audited=audited) != before


def test_a_variable_of_the_launcher_counts_if_it_is_named(monkeypatch, audited):
    dataset = script("get = lambda name: os.environ[name]\ndataset = lambda: get('RANK')", os=os)
    before = digest(dataset, audited=audited)
    monkeypatch.setenv("RANK", "7")
    assert digest(dataset, audited=audited) != before


@pytest.fixture
def checkout(tmp_path_factory, monkeypatch):
    """Makes a new copy of the package `project` the one that an import finds."""

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "project"]:
            del sys.modules[name]

    def write(**modules):
        forget()
        folder = tmp_path_factory.mktemp("checkout")
        (folder / "project").mkdir()
        for name, source in ({"__init__": ""} | modules).items():
            (folder / "project" / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(folder)

    yield write
    forget()


LAZY = [
    "from project.augment import CROP; return CROP",
    "from project import augment; return augment.CROP",
    "import project.augment; return project.augment.CROP",
    "import project.augment as augment; return augment.CROP",
    "return importlib.import_module('project.augment').CROP",
    "from project.steps import crop; return crop()",
    "from project.steps import lazy_crop; return lazy_crop()",
]
STEPS = """
from .augment import CROP
def crop(): return CROP
def lazy_crop():
    from . import augment
    return augment.CROP
"""


@pytest.mark.parametrize("is_imported", [False, True], ids=["not imported", "imported"])
@pytest.mark.parametrize("body", LAZY)
def test_a_lazy_import_counts_and_is_not_carried_out(checkout, body, is_imported, audited):
    dataset = script(f"def dataset(): {body}", importlib=importlib)

    def run(crop):
        checkout(augment=f"CROP = {crop}", steps=STEPS)
        if is_imported:
            dataset()
        before = digest(dataset, audited=audited)
        assert ("project" in sys.modules) == is_imported
        assert dataset() == crop
        return before

    assert run(1) == run(1) != run(2)


def test_a_change_after_a_late_import_counts(checkout, audited):
    checkout(augment="CROP = int('1')")
    dataset = script(f"def dataset(): {LAZY[0]}")
    digests = {digest(dataset, audited=audited)}
    for crop in (2, 3):
        importlib.import_module("project.augment").CROP = crop
        digests.add(digest(dataset, audited=audited))
    assert len(digests) == 3


def test_what_a_module_will_read_on_import_counts(checkout, monkeypatch, audited):
    checkout(augment="import os, sys\nCROP = os.environ['CROP'], sys.argv[1]")
    dataset = script(f"def dataset(): {LAZY[0]}")
    digests = set()
    for variable, argument in ("11", "12", "21"):
        monkeypatch.setenv("CROP", variable)
        monkeypatch.setattr(sys, "argv", ["train.py", argument])
        digests.add(digest(dataset, audited=audited))
    assert len(digests) == 3
