"""A job that is seeded and alone gets the same batches every time."""

import os
import random
import time
from functools import partial

import pytest
import torch
from torch.utils import data

from potluck import DataLoader
from samples import Samples, assert_exact, indices_of, one_pass, stack


class Jittery(Samples):
    """Takes another time in every run, which no seed controls."""

    def __getitem__(self, index):
        time.sleep(os.urandom(1)[0] / 200_000)
        return super().__getitem__(index)


class JitteryBatches(Jittery):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def stack_shuffled(samples):
    return stack(random.sample(samples, len(samples)))


def run(make, dataset, seed=3, **options):
    torch.manual_seed(seed)
    loader = make(dataset, 8, **{"shuffle": True, "num_workers": 2, **options})
    return [one_pass(loader) for _ in range(2)], torch.rand(1).item()


@pytest.mark.lengthy
@pytest.mark.parametrize("dataset", [Jittery(100), JitteryBatches(100)], ids=["rows", "batches"])
@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": False}, {"num_workers": 0}, {"persistent_workers": True}, {"order": "fixed"}],
    ids=str,
)
def test_a_seeded_run_repeats_with_torchs_indices_and_draws(dataset, options):
    passes, draw = run(DataLoader, dataset, share="first", **options)
    assert_exact(passes, 100)
    assert run(DataLoader, dataset, share="second", **options) == (passes, draw)
    assert run(DataLoader, dataset, 4, share="third", **options)[0] != passes

    for_torch = {name: value for name, value in options.items() if name != "order"}
    expected, expected_draw = run(data.DataLoader, dataset, **for_torch)
    assert list(map(indices_of, passes)) == list(map(indices_of, expected))
    # Without workers, torch's dataset draws from the trainer's generators, though not this one's.
    assert draw == expected_draw


@pytest.mark.parametrize("is_shared", [False, True])
def test_with_a_seed_or_share_the_worker_count_does_not_matter(is_shared):
    def with_workers(count):
        make = partial(DataLoader, **{"share": f"a{count}"} if is_shared else {"seed": 1})
        return run(make, Jittery(100), num_workers=count, collate_fn=stack_shuffled)

    assert with_workers(1) == with_workers(3)


def test_jobs_that_were_seeded_alike_never_repeat_a_copy_once_they_have_met(start):
    trainers = [start(), start()]
    for trainer in trainers:
        trainer.seed_numpy(0)
    trainers[0].finish(2)
    trainers[1].finish(1)
    trainers[0].quit()
    assert_exact(trainers[1].finish(4), 200)
