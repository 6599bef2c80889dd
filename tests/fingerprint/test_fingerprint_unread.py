"""What an audited fingerprint leaves out: settings that are never read, and seeding."""

import argparse
import dataclasses
import random
import textwrap
from types import SimpleNamespace

import pytest
from fingerprints import digest, script

from potluck._fingerprint import only_seeds


@dataclasses.dataclass
class Options:
    crop: int
    lr: float


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenOptions:
    crop: int
    lr: float


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


DATASET = """
import copy, json

def helper(index, options):
    return options{crop}

class Crop:
    def __init__(self, options):
        self.options = options

    def __call__(self):
        return self.options{crop}

class Dataset:
    def __init__(self, args):
        self.args = args
        self.note = args{lr} > 0

    def __getitem__(self, index):
{body}

dataset = Dataset(config)
"""
CONFIGS = [argparse.Namespace, SimpleNamespace, Options, FrozenOptions, dict, AttributeDict]


def build(make, body, **settings):
    crop, lr = ('["crop"]', '["lr"]') if make is dict else (".crop", ".lr")
    body = textwrap.indent(body.replace(".crop", crop), " " * 8)
    return script(DATASET.format(body=body, crop=crop, lr=lr), config=make(**settings))


@pytest.mark.parametrize("make", CONFIGS)
@pytest.mark.parametrize(
    "body",
    [
        "return self.args.crop",
        "args = self.args\nreturn [args.crop for _ in range(index)]",
        "return self.args.crop if self.args is not None else 0",
        "return helper(index, self.args)",
        "return helper(index + 1, options=self.args)",
        "return Crop(self.args)()",
        "return config.crop",
    ],
)
def test_only_the_entries_that_are_read_count(make, body):
    def run(audited=True, **settings):
        return digest(build(make, body, **settings), audited=audited)

    assert run(crop=1, lr=1) == run(crop=1, lr=2) != run(crop=2, lr=1)
    assert run(False, crop=1, lr=1) != run(False, crop=1, lr=2)


@pytest.mark.parametrize(
    ("make", "body"),
    [
        (dict, "return self.args.get('crop', 0)"),
        (dict, "return 'crop' in self.args and self.args['crop']"),
        (argparse.Namespace, "return getattr(self.args, 'crop', None)"),
        (argparse.Namespace, "return '{0.args.crop}'.format(self)"),
    ],
)
def test_a_lookup_by_a_written_name_is_a_read(make, body):
    def run(**settings):
        return digest(build(make, body, **settings), audited=True)

    assert run(crop=1, lr=1) == run(crop=1, lr=2) != run(crop=2, lr=1)


@pytest.mark.parametrize("make", CONFIGS)
def test_a_config_that_only_the_constructor_read_does_not_count(make):
    first, second = (build(make, "return index", crop=1, lr=lr) for lr in (1, 2))
    assert digest(first, audited=True) == digest(second, audited=True)


@pytest.mark.parametrize("make", CONFIGS)
@pytest.mark.parametrize(
    "body",
    [
        "return self.args",
        "return self.args[index]",
        "return getattr(self.args, index)",
        "return getattr(self.args, 'l' + index)",
        "return self.args.get('l' + index)",
        "return vars(self.args)",
        "return self.args.__dict__",
        "return json.dumps(self.args)",
        "return f'{self.args}'",
        "return dict(**self.args)",
        "return [*self.args]",
        "other = self.args\nreturn copy.copy(other)",
        "other = self.args or None\nreturn str(other)",
        "other = self.args if index else None\nreturn str(other)",
        "a, b = self.args, index\nreturn str(a)",
        "self.other = self.args\nreturn str(self.other)",
        "return (lambda: str(self.args))()",
        "return (lambda it: str(it))(self.args)",
        "return index(self.args)",
        "return str(vars(self))",
        "return str(self.__dict__)",
        "return str(getattr(self, index))",
    ],
)
def test_a_config_that_goes_anywhere_else_counts_in_full(make, body):
    first, second = (build(make, body, crop=1, lr=lr) for lr in (1, 2))
    assert digest(first, audited=True) != digest(second, audited=True)


def test_nested_configs_are_narrowed_at_each_level():
    def run(**data):
        source = "class A:\n def f(self): return self.cfg['data'].crop\ndataset = A()"
        dataset = script(source)
        dataset.cfg = {"data": SimpleNamespace(**data), "optimizer": data["lr"]}
        return digest(dataset, audited=True)

    assert run(crop=1, lr=1) == run(crop=1, lr=2) != run(crop=2, lr=1)


def test_a_method_of_a_config_reads_for_its_caller():
    source = """
        import dataclasses

        @dataclasses.dataclass
        class Config:
            crop: int
            lr: float
            area = property(lambda self: self.crop**2)

            def double(self):
                return 2 * self.crop

        class Dataset:
            def __getitem__(self, index):
                return self.config.double()

        dataset = Dataset()
        dataset.config = Config(CROP, LR)
    """

    def run(crop, lr):
        return digest(script(source, CROP=crop, LR=lr), audited=True)

    assert run(1, 1) == run(1, 2) != run(2, 1)


def test_a_dict_of_data_counts_though_no_code_seems_to_read_it():
    def run(label):
        dataset = script("class A: pass\ndataset = A()")
        dataset.labels = {"cat": label}
        return digest(dataset, audited=True)

    assert run(1) != run(2)


SEEDING = """
import argparse, functools, os, random
import numpy as np
args = argparse.Namespace(seed=3)
generator, sizes = random.Random(), []
def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed % 2**32)
"""


@pytest.mark.parametrize(
    "source",
    [
        "dataset = np.random.seed",
        "dataset = seed_all",
        "dataset = lambda worker: seed_all(args.seed + worker)",
        "dataset = lambda worker: np.random.seed(np.random.get_state()[1][0] + worker)",
        "dataset = lambda worker: generator.seed(os.getpid())",
        "dataset = functools.partial(lambda worker, seed: seed_all(seed + worker), seed=1)",
        "dataset = functools.partial(lambda worker, a: seed_all(a.seed + worker), a=args)",
        "dataset = (lambda seed: lambda worker: random.seed(seed + worker))(5)",
        "def dataset(worker):\n import random\n from numpy.random import seed\n"
        " random.seed(worker)\n seed(worker)",
        "class A:\n def __call__(self, worker): seed_all(self.seed + worker)\n"
        "dataset = A(); dataset.seed = 1",
        "def dataset(worker):\n seed = np.random.SeedSequence([1, worker]).generate_state(1)[0]\n"
        " if seed > 0:\n  seed_all(int(seed))",
    ],
)
def test_a_function_that_only_seeds_is_recognised(source):
    assert only_seeds(script(SEEDING + source))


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
        "dataset(worker - 1)",
    ],
)
def test_a_function_that_does_more_is_not(statement):
    signature = "worker, extra=sizes.append" if "extra" in statement else "worker, kept=sizes"
    source = (
        "def configure(worker): args.size = worker\n"
        "def call(function): function(1)\n"
        f"def dataset({signature}):\n seed_all(worker)\n {statement}"
    )
    assert not only_seeds(script(SEEDING + source))


@pytest.mark.parametrize(
    "source",
    [
        "class A(random.Random):\n def seed(self, n=0): sizes.append(n)\nown = A()\n"
        "dataset = lambda worker: own.seed(worker)",
        "class A:\n def __call__(self): pass\n def seed(self, n): sizes.append(n)\nown = A()\n"
        "def dataset(worker):\n it = own\n it.seed(worker)",
        "def own(): pass\nown.seed = sizes.append\n"
        "def dataset(worker):\n it = own\n it.seed(worker)",
        "own = functools.partial(max, [1], key=sizes.append)\ndataset = lambda worker: own()",
        "def dataset(worker):\n from os import chdir as f\n if worker < 0:\n"
        "  from random import seed as f\n f('/')",
        "def dataset(worker):\n for n in (0, 1):\n  if n: f('/')\n  from os import chdir as f",
    ],
    ids=["subclass", "object", "function's attribute", "partial", "two imports", "late import"],
)
def test_an_effect_that_looks_like_seeding_is_not_taken_for_it(source):
    assert not only_seeds(script(SEEDING + source))


def test_a_patched_seeding_function_is_judged_by_its_code(monkeypatch):
    patch = script(SEEDING + "dataset = lambda seed: sizes.append(seed)")
    monkeypatch.setattr("random.seed", patch)
    assert not only_seeds(script(SEEDING + "dataset = seed_all"))


def test_seeding_a_generator_in_a_librarys_module_counts(monkeypatch):
    """The search for generators does not enter a library, so no sample reseeds this one."""
    monkeypatch.setattr(pytest, "generator", random.Random(), raising=False)
    source = "dataset = lambda worker: library.generator.seed(1)"
    assert not only_seeds(script(source, library=pytest))
