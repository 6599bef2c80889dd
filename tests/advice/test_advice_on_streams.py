"""Jobs over a finite stream that share nothing are told what to change, and then share."""

import argparse
import random
import time

import numpy as np
import pytest
import torch
from advice_tools import Told, loader, sweep
from torch.utils import data

from forked import one_after_another, together

pytestmark = pytest.mark.lengthy

ROWS = 1200
MANY_HITS = ROWS // 2


class Numbers(data.IterableDataset):
    def __init__(self, step=int):
        self.step = step

    def __iter__(self):
        return map(self.step, range(ROWS))


class Shuffled(data.IterableDataset):
    def __init__(self, make_generator):
        self.make_generator = make_generator

    def __iter__(self):
        rows = list(range(ROWS))
        self.make_generator().shuffle(rows)
        return iter(rows)


class Held(data.IterableDataset):
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def __iter__(self):
        return iter(self.generator.permutation(ROWS))


class Remembering(data.IterableDataset):
    def __iter__(self):
        return iter(range(ROWS))

    def state_dict(self):
        return {"buffer": bytes(5000)}

    def load_state_dict(self, state):
        pass


class Noise:
    def __init__(self):
        self.generator = random.Random(0)

    def __call__(self, value):
        return value, self.generator.random()


class Counting:
    batches = 0

    def __call__(self, samples):
        self.batches += 1
        return samples


def noisy(value):
    return value, random.random()


def worker_seed():
    return data.get_worker_info().seed


def stream(dataset=None, **options):
    defaults = {"shuffle": False, "generator": torch.Generator().manual_seed(0)}
    return loader(dataset or Numbers(), **defaults | options)


MOVE = "Move that step into the dataset, or into the training loop"
SEED_IT = "Seed it with a fixed number, or with torch.utils.data.get_worker_info().seed"
CASES = {
    "no workers": ("With num_workers=1 it can share", lambda n: stream(num_workers=0), None),
    "other workers": ("the same num_workers", lambda n: stream(num_workers=1 + n), None),
    "other seeds": (
        "Give every job's loader generator=torch.Generator().manual_seed(0)",
        lambda n: stream(generator=None),
        None,
    ),
    "a generator in the dataset": (
        "give a seed to every generator that the dataset holds",
        lambda n: stream(Held(None)),
        lambda n: stream(Held(0)),
    ),
    "the clock": (
        SEED_IT,
        lambda n: stream(Shuffled(lambda: random.Random(time.time_ns()))),
        lambda n: stream(Shuffled(lambda: random.Random(0))),
    ),
    "no seed": (
        SEED_IT,
        lambda n: stream(Shuffled(lambda: np.random.default_rng())),
        lambda n: stream(Shuffled(lambda: np.random.default_rng(worker_seed()))),
    ),
    "draws in collate_fn": (
        MOVE,
        lambda n: stream(collate_fn=noisy),
        lambda n: stream(Numbers(noisy)),
    ),
    "a generator in collate_fn": (
        MOVE,
        lambda n: stream(collate_fn=Noise()),
        lambda n: stream(Numbers(Noise())),
    ),
    "a count in collate_fn": (MOVE, lambda n: stream(collate_fn=Counting()), None),
    "a large state": (
        "a large state_dict, the same batch_size",
        lambda n: stream(Remembering(), batch_size=(7, 11)[n]),
        lambda n: stream(Remembering(), batch_size=7),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_jobs_share_once_they_follow_the_advice(case):
    advice, before, after = CASES[case]
    hits, told = sweep(before, passes=1)
    assert hits < ROWS // 8 and advice in told
    hits, told = sweep(after or (lambda n: stream()), passes=1)
    assert hits > MANY_HITS and "share='s'" not in told


@pytest.mark.parametrize("window", ["64KiB", "64MiB"])
def test_jobs_that_are_more_than_a_window_apart(window):
    def job(number, meet):
        with Told() as told, stream(window=window) as made:
            for _ in one_after_another(number, meet):
                list(made)
        return made.stats().hits, told.text

    _, (hits, told) = together(job)
    is_told = "give every job a larger window= (`potluck run --window`)" in told
    assert (hits == 0 and is_told) if window == "64KiB" else (hits > MANY_HITS and not is_told)


def test_the_next_workers_count_a_setting_that_was_read():
    args = argparse.Namespace(scale=2, lr=0.1)
    dataset = Numbers(lambda row: row * getattr(args, "elacs"[::-1]))
    hits, told = sweep(lambda n: stream(dataset), passes=1)
    assert hits == 0 and "The next workers that this loader starts will count it" in told
    assert sweep(lambda n: stream(dataset), passes=2)[0] > MANY_HITS


def test_an_endpoint_leaves_a_stream_on_its_host(monkeypatch):
    monkeypatch.setenv("POTLUCK_TOKEN", "a-token-that-is-long-enough")
    hits, told = sweep(lambda n: stream(endpoint="127.0.0.1:1"), passes=1)
    assert hits > MANY_HITS and "shared only on its own host" in told
