"""Jobs edit their data, files and settings at random, and get what the plain function gives."""

import argparse
import copy
import os
import random

import numpy as np
import pytest
import torch

import potluck
from compiled_readers import read_in_c
from forked import together
from potluck._cache.reruns import Reruns
from potluck._fingerprint import StateWatch, fingerprint
from potluck._objects.trace import Trace

pytestmark = pytest.mark.lengthy

LENGTH, SCALE = 6, 1


class Samples:
    """A sample shows every setting. With `size` rows that is too much to watch at each call."""

    shared = 0

    def __init__(self, root, size):
        self.root, self.args = str(root), argparse.Namespace(crop=0, rate=0)
        self.labels, self.array, self.tensor = [0] * size, np.zeros(size * 8), torch.zeros(size * 8)
        self.rows, self.tags = [{"boxes": [0]} for _ in range(LENGTH)], set()
        self.mapped = np.load(f"{root}/mapped.npy", "r")
        self.late, self.unread = None, 0

    def sample(self, index):
        self.late = self.late or [self.args.crop]
        with open(f"{self.root}/{index}.txt") as file:
            text = file.read()
        settings = SCALE, self.shared, self.args.crop, self.late[0], os.environ["STRENGTH"]
        # These are not the rows of the index, which a key would cover.
        data = self.labels[~index], self.array[~index], self.tensor[~index].item()
        files = text, os.path.exists(f"{self.root}/{index}.flag"), int(self.mapped[index])
        return settings, data, self.rows[index]["boxes"][0], index in self.tags, files

    def __getitem__(self, index):
        return self.sample(index)


class ReadsInC(Samples):
    def sample(self, index):
        return Samples.sample(self, index), read_in_c(f"{self.root}/{index}.c")


def edit_memory(dataset, draw):
    index, value = draw.randrange(LENGTH), draw.randrange(2)
    draw.choice(
        [
            lambda: globals().update(SCALE=value),
            lambda: os.environ.update(STRENGTH=str(value)),
            lambda: setattr(Samples, "shared", value),
            lambda: setattr(dataset.args, draw.choice(["crop", "rate"]), value),
            lambda: setattr(dataset, draw.choice(["late", "unread"]), None),
            lambda: setattr(dataset, "rows", copy.deepcopy(dataset.rows)),
            lambda: dataset.labels.__setitem__(~index, value),
            lambda: dataset.array.__setitem__(~index, value),
            lambda: (
                np.from_dlpack(dataset.tensor).flags.writeable
                and np.from_dlpack(dataset.tensor).__setitem__(~index, value)
            ),
            lambda: dataset.rows[index]["boxes"].__setitem__(0, value),
            lambda: dataset.tags.symmetric_difference_update({index}),
        ]
    )()


def edit_files(root, draw):
    index, value = draw.randrange(LENGTH), draw.randrange(2)
    flag = root / f"{index}.flag"
    draw.choice(
        [
            lambda: (root / f"{index}.{draw.choice(['txt', 'c'])}").write_text(str(value)),
            lambda: flag.touch() if value else flag.unlink(missing_ok=True),
            lambda: np.load(root / "mapped.npy", "r+").__setitem__(index, value),
        ]
    )()


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("STRENGTH", "0")
    monkeypatch.setitem(globals(), "SCALE", 1)
    monkeypatch.setattr(Samples, "shared", 0)
    np.save(tmp_path / "mapped.npy", np.zeros(LENGTH, int))
    for index in range(LENGTH):
        for suffix in ("txt", "c"):
            (tmp_path / f"{index}.{suffix}").write_text("0")
    return tmp_path


@pytest.mark.parametrize("seed", range(12))
def test_no_result_differs_from_the_plain_functions(seed, root):
    kind, size = (Samples, Samples, ReadsInC)[seed % 3], (LENGTH, 20_000)[seed // 3 % 2]
    # A small function is watched in full, so its edits may come at any time and not only between
    # epochs.
    may_edit_anytime = kind is Samples and size == LENGTH
    jobs, rounds = 3, 25

    def job(number, meet):
        draw, hits = random.Random(seed * jobs + number), 0
        for turn in range(jobs * rounds):
            meet()
            if turn % jobs != number:
                continue
            if turn < jobs or draw.random() < 0.25:
                hits += cached.stats().hits if turn >= jobs else 0  # noqa: F821
                dataset = kind(root, size)
                # A version turns the rechecks off, which could otherwise hide a fault.
                cached = potluck.cache(dataset.sample if seed >= 6 else dataset, version="1")
            for position, index in enumerate(draw.sample(range(LENGTH), LENGTH)):
                if draw.random() < (0.5 if position == 0 else 0.1 * may_edit_anytime):
                    edit_memory(dataset, draw) if draw.random() < 0.7 else edit_files(root, draw)
                expected = copy.copy(dataset).sample(index)
                assert (cached(index) if seed >= 6 else cached[index]) == expected, (turn, index)
        return hits + cached.stats().hits

    assert sum(together(job, jobs)) > jobs * rounds


@pytest.mark.parametrize("seed", range(6))
def test_no_edit_at_any_moment_gives_another_job_a_wrong_entry(seed, root, monkeypatch):
    """The first job edits large data between any two calls, and so undoes many of its edits."""
    draw, dataset = random.Random(seed), Samples(root, 20_000)

    # Chance decides what the clock would, so each seed takes its own mix of the two paths.
    monkeypatch.setattr(Reruns, "pays_for_check", lambda *_: draw.random() < seed / 5)
    monkeypatch.setattr(Reruns, "are_due_before", lambda *_: draw.random() < 0.4)

    def total(number):
        return sum(table[~(number % LENGTH)].item() for table in (dataset.array, dataset.tensor))

    states, tables = [], (dataset.array, dataset.tensor.numpy())
    cached = potluck.cache(total, version="1")
    for number in range(300):
        if draw.random() < 0.2:
            draw.choice(tables)[~draw.randrange(2)] = draw.randrange(2)
        assert cached(number) == total(number)
        states.append(tuple(table[-2:].tobytes() for table in tables))
    hits = 0
    for state in set(states):
        for table, items in zip(tables, state, strict=True):
            table[-2:] = np.frombuffer(items, table.dtype)
        later = potluck.cache(total, version="1")
        numbers = [it for it in range(300) if it % LENGTH < 2]
        assert list(map(later, numbers)) == list(map(total, numbers))
        hits += later.stats().hits
    assert hits > 20


@pytest.mark.parametrize("size", [LENGTH, 20_000])
def test_a_complete_watch_sees_whatever_changes_the_fingerprint(root, size):
    draw, dataset, changes = random.Random(0), Samples(root, size), 0
    for _ in range(200):
        before = fingerprint(dataset, trace=(trace := Trace()))
        watch = StateWatch(trace) if size == LENGTH else StateWatch(trace, 1 << 22)
        assert watch.is_complete and not watch.has_changed()
        edit_memory(dataset, draw)
        has_changed = fingerprint(dataset) != before
        assert watch.has_changed() or not has_changed
        changes += has_changed
    assert changes > 50
