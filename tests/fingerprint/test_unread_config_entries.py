"""The entries of a config that a fingerprint leaves out, for as long as nothing reads them."""

import argparse
import contextlib
import copy
import dataclasses
import pickle
import textwrap
from types import SimpleNamespace

import pytest
from fingerprints import digest, script, watched_fingerprint

from potluck._fingerprint import ConfigWatch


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


def first_sample(dataset):
    return dataset[1]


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
        return digest(build(make, body, **settings), audited=audited, read=first_sample)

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
        return digest(build(make, body, **settings), audited=True, read=first_sample)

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
    def read(dataset):
        """Each form of config supports only some of the bodies, and each body some indices."""
        samples = []
        for index in ("lr", "r", "args", str):
            with contextlib.suppress(TypeError, AttributeError, KeyError):
                samples.append(str(dataset[index]))
        return samples

    first, second = (build(make, body, crop=1, lr=lr) for lr in (1, 2))
    digests = [digest(it, audited=True, read=read) for it in (first, second)]
    # A body that only raises for this form of config reads nothing, and so need not count.
    assert digests[0] != digests[1] or read(first) == read(second) == []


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
        return digest(script(source, CROP=crop, LR=lr), audited=True, read=first_sample)

    assert run(1, 1) == run(1, 2) != run(2, 1)


def test_a_dict_of_data_counts_though_no_code_seems_to_read_it():
    def run(label):
        dataset = script("class A: pass\ndataset = A()")
        dataset.labels = {"cat": label}
        return digest(dataset, audited=True)

    assert run(1) != run(2)


@pytest.mark.parametrize("make", CONFIGS)
@pytest.mark.parametrize(
    "use",
    [
        repr,
        copy.copy,
        lambda it: pickle.loads(pickle.dumps(it)),
        bool,
        lambda it: it == it,
        lambda it: it.__class__,
    ],
)
def test_a_config_behaves_as_ever_while_it_is_watched_and_afterwards(make, use):
    dataset = build(make, "return index", crop=1, lr=2)
    config, expected = dataset.args, use(dataset.args)
    found = watched_fingerprint(dataset, audited=True)
    assert [it.value for it in found.configs if not isinstance(it.value, type)] == [config]
    with ConfigWatch(found.configs), ConfigWatch(found.configs):
        assert isinstance(config, make)
        assert watched_fingerprint(dataset, audited=True) == found
        result = use(config)
    assert (result, type(result), type(config)) == (expected, type(expected), make)
