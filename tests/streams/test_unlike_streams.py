"""Streams that only look alike are not shared: each job gets torch's batches, and is told why."""

import argparse
import os
import random
import time

import numpy as np
import pytest
import torch
from stream_tools import Stateful, Stream, read, shared, torchs

from forked import noted, together

pytestmark = pytest.mark.lengthy


def assert_apart(datasets, why, first=None, second=None):
    first, second = first or {}, second or {}
    with (
        noted() as told,
        shared(datasets[0], **first) as one,
        shared(datasets[-1], **second) as two,
    ):
        assert read(one) == read(torchs(datasets[0], **first))
        assert read(two) == read(torchs(datasets[-1], **second))
    assert why in "\n".join(told)
    return two.stats().hits


def mixed(samples):
    return samples, torch.rand(()).item()


def sometimes_mixed(samples):
    return mixed(samples) if any(index == 900 for index, *_ in samples) else samples


def reseeding(samples):
    random.seed(len(samples))
    return samples


class Resizing(Stream):
    def collate(self, samples):
        self.width += 1
        return samples


@pytest.mark.parametrize("collate_fn", [mixed, reseeding])
@pytest.mark.parametrize("in_first", [True, False])
def test_a_collate_fn_that_draws(tmp_path, collate_fn, in_first):
    options = [{"collate_fn": collate_fn}, {"batch_size": 10}][:: 1 if in_first else -1]
    assert not assert_apart([Stream(tmp_path)], "collate_fn draws random numbers", *options)


@pytest.mark.parametrize("kind", [Stream, Stateful])
@pytest.mark.parametrize("in_first", [True, False])
def test_a_collate_fn_that_draws_only_late(tmp_path, kind, in_first):
    options = [{"collate_fn": sometimes_mixed}, {"batch_size": 10}][:: 1 if in_first else -1]
    assert assert_apart([kind(tmp_path)], "collate_fn draws random numbers", *options) > 600


def test_a_collate_fn_that_changes_the_dataset(tmp_path):
    dataset = Resizing(tmp_path)
    second = {"collate_fn": dataset.collate, "batch_size": 100}
    assert not assert_apart([dataset], "collate_fn changes the dataset", None, second)


class Numbering(Stateful):
    def collate(self, samples):
        return self.done, samples


def test_a_collate_fn_that_sees_the_dataset_change(tmp_path):
    dataset = Numbering(tmp_path)
    second = {"collate_fn": dataset.collate, "batch_size": 100}
    assert not assert_apart([dataset], "something that the stream changes", None, second)


class Lazy:
    table = None

    def __call__(self, samples):
        self.table = self.table or {"set": "up"}
        return samples


def test_a_collate_fn_that_sets_itself_up_does_share(tmp_path):
    dataset = Stream(tmp_path)
    with shared(dataset, collate_fn=Lazy()) as one, shared(dataset, collate_fn=Lazy()) as two:
        assert read(one) == read(two) == read(torchs(dataset, collate_fn=Lazy()))
        assert two.stats().hits > 1000


class Reusing(Stream):
    """It yields one list again and again, so each batch holds its last sample many times."""

    def __iter__(self):
        row = [0]
        for row[0] in self.indices():
            yield row


def test_a_stream_that_reuses_its_sample(tmp_path):
    dataset = Reusing(tmp_path)
    with noted(), shared(dataset) as one, shared(dataset, 10) as two, shared(dataset) as three:
        assert read(one) == read(three) == read(torchs(dataset))
        assert read(two) == read(torchs(dataset, 10))
        assert two.stats().hits == 0 and three.stats().hits > 1000


class Growing(Stateful):
    def state_dict(self):
        return super().state_dict() | {"seen": bytes(20 * self.done)}


def test_a_state_that_grows_large(tmp_path):
    hits = assert_apart([Growing(tmp_path)], "has grown too large", None, {"batch_size": 10})
    assert 200 < hits < 400


class Unsendable(Stream):
    def __iter__(self):
        return ((it for it in [index]) for index in self.indices())


def test_samples_that_only_collate_fn_can_send(tmp_path):
    options = {"collate_fn": lambda samples: list(map(next, samples))}
    assert not assert_apart([Unsendable(tmp_path)], "cannot be sent", options, options)


class Reflective(Stream):
    def __init__(self, folder, args):
        super().__init__(folder)
        self.args = args

    def sample(self, index):
        return super().sample(index * (getattr(self.args, "elacs"[::-1]) if index > 500 else 1))


def test_a_setting_that_only_a_late_sample_reads(tmp_path):
    datasets = [Reflective(tmp_path, argparse.Namespace(scale=scale)) for scale in (1, 2)]
    assert assert_apart(datasets, "has read a setting that did not count") < 500


class Wandering(Stream):
    """From some row on, its samples hold the id of the job's process."""

    def __init__(self, folder, source, since):
        super().__init__(folder)
        self.source, self.since = source, since

    def __iter__(self):
        number = self.source()
        return ((index, number * (index >= self.since)) for index in self.indices())


def seeded_by_clock():
    return random.Random(time.time_ns()).random()


def reseeded_by_system():
    np.random.seed()
    return np.random.rand()


@pytest.mark.parametrize(
    ("source", "since"),
    [
        (os.getpid, 0),
        (os.getpid, 100),
        (seeded_by_clock, 1000),
        (lambda: random.Random().random(), 1000),
        (lambda: np.random.default_rng().random(), 1000),
        (reseeded_by_system, 1000),
    ],
)
def test_a_stream_that_does_not_repeat(tmp_path, source, since):
    def job(number, meet):
        with noted() as told, shared(Wandering(tmp_path, source, since)) as loader:
            batches = iter(loader)
            first = read(batches, 4)
            meet()
            last = (first + read(batches))[-1]
            meet()
        return last, loader.stats().hits, told

    (one, hits, told), (two, more_hits, more_told) = together(job)
    assert one != two and hits == more_hits == 0
    assert "the stream does not repeat" in "\n".join(told + more_told)
