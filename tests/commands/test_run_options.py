"""`potluck run --fingerprint` and `--window`."""

import json
import random
import sqlite3
import threading

import pytest
from as_run import under_run
from torch.utils import data

from forked import in_step, noted, one_after_another
from harness import feeds
from jobs.launch import output_of, python

ROWS = 200


class Table(data.Dataset):
    """No fingerprint can tell two of these apart, and the audit can only by one sample."""

    def __init__(self, name):
        self.database = sqlite3.connect(":memory:", check_same_thread=False)
        self.database.execute("create table t as select ? as name", [name])

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        [name] = self.database.execute("select name from t").fetchone()
        return name if index == 77 else "", random.getrandbits(62)


def loader_over(dataset):
    return data.DataLoader(dataset, 10, shuffle=True, num_workers=1)


def copies(batches):
    return {copy for _, drawn in batches for copy in drawn.tolist()}


def test_a_fingerprint_lets_opaque_datasets_share():
    def job(_, meet):
        with noted() as warnings:
            return copies(in_step(loader_over(Table("train")), meet)), warnings

    (first, warnings), (second, _) = under_run(job, 2, share="s")
    assert first.isdisjoint(second) and "fingerprint" in warnings[0]
    (first, warnings), (second, _) = under_run(job, 2, share="s", fingerprint="v1")
    assert len(first & second) > ROWS / 2 and not warnings


def in_a_loop(_):
    return {name: loader_over(Table(name)) for name in ("train", "val")}


def in_either_order(number):
    def train():
        return loader_over(Table("train"))

    def val():
        return loader_over(Table("val"))

    return {build.__name__: build() for build in ((train, val) if number else (val, train))}


def in_threads(number):
    loaders = {}
    for name in ("train", "val") if number else ("val", "train"):
        thread = threading.Thread(
            name=name, target=lambda name=name: loaders.update({name: loader_over(Table(name))})
        )
        thread.start(), thread.join()
    return loaders


@pytest.mark.parametrize("build", [in_a_loop, in_either_order, in_threads])
def test_one_fingerprint_keeps_a_scripts_datasets_apart(build):
    def job(number, meet):
        loaders, seen = build(number), {}
        for _ in one_after_another(number, meet):
            for name in ("train", "val") if number else ("val", "train"):
                with noted():
                    seen[name] = copies(loaders[name])
        return seen

    first, second = under_run(job, 2, share="s", fingerprint="v1")
    for name, other in ("train", "val"), ("val", "train"):
        assert len(first[name] & second[name]) > ROWS / 2
        assert first[name].isdisjoint(second[other])


def test_a_rebuilt_loader_returns_to_its_feed_unless_the_dataset_has_changed():
    def job(*_):
        dataset, loaders, counts = Table("val"), [], []
        for size in 1, 1, 2:
            dataset.size = size
            loaders.append(loader_over(dataset))
            list(loaders[-1])
            counts.append(len(feeds()))
        return counts

    assert under_run(job, share="s", fingerprint="v1") == [[1, 1, 2]]


@pytest.mark.lengthy
def test_the_command_hands_both_on(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, sqlite3, torch\n"
        "class Opaque(list): pass\n"
        "(dataset := Opaque(range(4))).database = sqlite3.connect(':memory:')\n"
        "list(loader := torch.utils.data.DataLoader(dataset, num_workers=1))\n"
        "os.system(f'{os.sys.executable} -m potluck status --json')"
    )
    options = "--share", "s", "--fingerprint", "v 1", "--window", " 3 mib"
    with python("-m", "potluck", "run", *options, tmp_path / "train.py") as process:
        [feed] = json.loads(output_of(process))["feeds"]
    assert (feed["name"], feed["window_limit"]) == ("s", 3 << 20)
