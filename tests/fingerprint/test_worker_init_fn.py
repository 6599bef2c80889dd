"""A `worker_init_fn` counts for sharing only if running it changes something."""

import multiprocessing
import os
import sys
from types import ModuleType

import pytest
from fingerprints import script

from potluck._workers.probe import Probe
from potluck._workers.recipe import Recipe
from potluck._workers.setup import WorkerConfig

SCRIPT = """
import argparse, functools, os, random
import numpy as np
import torch
args, size = argparse.Namespace(seed=3), None
generator, sizes = random.Random(), []
def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed % 2**32)
class Dataset:
    def __getitem__(self, index):
        return size, len(sizes), getattr(args, "size", 0), getattr(self, "start", 0)
{source}
dataset = Dataset(), init
"""


def has_effect(source, **variables):
    dataset, init = script(SCRIPT.format(source=source), **variables)
    recipe = Recipe(dataset, None, init, True, False, False, False, config_reads=frozenset())
    config = WorkerConfig(0, 3, 0, os.getpid(), uses_torch=True, is_endless=False)
    with Probe(multiprocessing.get_context("fork"), recipe, config, [0], [], 0) as probe:
        assert probe.findings.seconds
        return probe.findings.init_has_effect


@pytest.mark.parametrize(
    "source",
    [
        "init = np.random.seed",
        "init = seed_all",
        "init = lambda worker: seed_all(args.seed + worker)",
        "init = lambda worker: np.random.seed(np.random.get_state()[1][0] + worker)",
        "init = lambda worker: generator.seed(os.getpid())",
        "init = functools.partial(lambda worker, seed: seed_all(seed + worker), seed=1)",
        "init = functools.partial(lambda worker, a: seed_all(a.seed + worker), a=args)",
        "init = (lambda seed: lambda worker: random.seed(seed + worker))(5)",
        "def init(worker):\n import random\n from numpy.random import seed\n"
        " random.seed(worker)\n seed(worker)",
        "class A:\n def __call__(self, worker): seed_all(self.seed + worker)\n"
        "init = A(); init.seed = 1",
        "def init(worker):\n seed = np.random.SeedSequence([1, worker]).generate_state(1)[0]\n"
        " if seed > 0:\n  seed_all(int(seed))",
        "init = lambda worker: np.random.seed(torch.initial_seed() % 2**32)",
        "def init(worker):\n info = torch.utils.data.get_worker_info()\n"
        " torch.manual_seed(info.seed + info.id)",
    ],
)
def test_a_function_that_only_seeds_has_no_effect(source):
    assert not has_effect(source)


@pytest.mark.parametrize(
    "statement",
    [
        "global size; size = worker",
        "args.size = worker",
        "sizes.append(worker)",
        "sizes[:] = [worker]",
        "mine = sizes; mine += [worker]",
        "os.environ['SIZE'] = str(worker)",
        "os.chdir('/')",
        "setattr(args, 'size', worker)",
        "np.seterr(all='raise')",
        "import this",
        "[sizes.append(n) for n in range(worker)]",
        "configure(worker)",
        "extra(worker)",
        "max([worker], key=extra)",
        "kept += [worker]",
        "call(extra)",
        "worker == 2 and sizes.append(1)",
        "torch.utils.data.get_worker_info().dataset.start = worker",
        "torch.set_default_dtype(torch.float64)",
    ],
)
def test_a_function_that_does_more_has_one(statement):
    signature = "worker, extra=sizes.append" if "extra" in statement else "worker, kept=sizes"
    source = (
        "def configure(worker): args.size = worker\n"
        "def call(function): function(1)\n"
        f"def init({signature}):\n seed_all(worker)\n {statement}"
    )
    assert has_effect(source)


@pytest.mark.parametrize(
    "source",
    [
        "class A(random.Random):\n def seed(self, n=0): sizes.append(n)\nown = A()\n"
        "init = lambda worker: own.seed(worker)",
        "class A:\n def __call__(self): pass\n def seed(self, n): sizes.append(n)\nown = A()\n"
        "def init(worker):\n it = own\n it.seed(worker)",
        "def own(): pass\nown.seed = sizes.append\ndef init(worker):\n it = own\n it.seed(worker)",
        "own = functools.partial(max, [1], key=sizes.append)\ninit = lambda worker: own()",
        "def init(worker):\n from os import chdir as f\n if worker < 0:\n"
        "  from random import seed as f\n f('/')",
        "def init(worker):\n for n in (0, 1):\n  if n: f('/')\n  from os import chdir as f",
    ],
    ids=["subclass", "object", "function's attribute", "partial", "two imports", "late import"],
)
def test_an_effect_that_looks_like_seeding_is_seen(source):
    assert has_effect(source)


def test_a_function_that_calls_an_unknown_library_may_have_any_effect(monkeypatch):
    library = ModuleType("some_library")
    library.__file__ = "/site-packages/some_library.py"
    monkeypatch.setitem(sys.modules, library.__name__, library)
    exec("import random\ngenerator = random.Random()", vars(library))
    assert has_effect("init = lambda worker: library.generator.seed(1)", library=library)


def test_so_may_one_whose_dataset_hides_its_state_from_the_fingerprint():
    source = "Dataset.__potluck_fingerprint__ = lambda self: 1\ninit = sizes.append"
    assert has_effect(source)
