"""How a difference between two datasets is put into words."""

import enum
import json
from pathlib import Path
from types import SimpleNamespace as Parts

import numpy as np
import pytest
from fingerprints import script

from potluck._fingerprint import fingerprint, first_difference

Mode = enum.Enum("Mode", "NEAREST CUBIC")


class Resize:
    def __init__(self, size):
        self.size = size


class Crop(Resize):
    pass


def difference(ours, theirs, **options):
    return first_difference(*(fingerprint(each, **options).outline for each in (ours, theirs)))


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        (Resize(224), Resize(192), ".size: 224 against 192"),
        (Resize((224, 224)), Resize([224, 224]), ".size: (224, 224) against [224, 224]"),
        (Resize(1), Crop(2), ": Resize against Crop"),
        (None, Resize(1), ": None against Resize"),
        ([Crop(1), Resize(1)], [Crop(1), Resize(2)], "[1].size: 1 against 2"),
        ([Crop(1), Resize(1)], [Resize(1)], ": list of 2 against list of 1"),
        ({"mode": "a", "p": 0.5}, {"mode": "b", "p": 1.0}, "[\"mode\"]: 'a' against 'b'"),
        (Mode.NEAREST, Mode.CUBIC, ": Mode.NEAREST against Mode.CUBIC"),
        (Path("/a"), Path("/b"), ": PosixPath('/a') against PosixPath('/b')"),
        (np.zeros((2, 3)), np.zeros((3, 2)), ".shape: (2, 3) against (3, 2)"),
        (Parts(a=1), Parts(a=1, b=2), ".b is missing from one of them"),
        ([*range(1000)], [*range(999), 0], " differs"),
        (lambda: 1, lambda: 2, " differs"),
        ("\x1b", "\n", ": '\\x1b' against '\\n'"),
    ],
)
def test_the_first_difference_is_named(ours, theirs, words):
    ours, theirs = (Parts(root="/data", transform=each) for each in (ours, theirs))
    assert difference(ours, theirs) == f"dataset.transform{words}"
    assert difference(ours, ours) is None


def test_a_setting_outside_the_dataset_is_named(monkeypatch):
    source = """
        import os

        class Dataset:
            def __getitem__(self, index):
                return SCALE, self.args.crop, os.getenv("FLIP")

        dataset = Dataset()
        dataset.args = ARGS
    """

    def outline(scale=1, crop=1, lr=1):
        dataset = script(source, SCALE=scale, ARGS=Parts(a_lr=lr, crop=crop))
        return fingerprint(dataset, config_reads=frozenset()).outline

    first = outline()
    assert first_difference(first, outline(lr=2)) is None
    assert first_difference(first, outline(crop=2, lr=2)) == "dataset.args.crop: 1 against 2"
    assert first_difference(first, outline(2)) == "dataset.__getitem__ -> SCALE: 1 against 2"
    monkeypatch.setenv("FLIP", "1")
    assert first_difference(first, outline()) == 'os.environ["FLIP"] is missing from one of them'


def test_secrets_are_not_shown(monkeypatch):
    monkeypatch.setenv("STORE_TOKEN", "hunter-two")

    def dataset(secret):
        url = f"postgres://me:{secret}@host/db"
        return Parts(api_key=secret, headers={secret: secret}, url=url, who="hunter-two")

    assert "hunter" not in json.dumps(fingerprint(dataset("hunter-one")).outline)
    assert difference(dataset("a"), dataset("b")) == "dataset.api_key differs"


def test_an_outline_is_bounded_and_still_shows_a_difference():
    def tree(depth, leaf):
        return {f"{n}{'-' * 500}": tree(depth - 1, leaf) if depth else leaf for n in range(12)}

    ours, theirs = (Parts(a=tree(3, "x" * 10_000), z=Resize(size)) for size in (1, 2))
    assert len(json.dumps(fingerprint(ours).outline)) < 200_000
    assert difference(ours, theirs).startswith("dataset.z")
