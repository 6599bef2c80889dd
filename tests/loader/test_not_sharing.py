"""A job that asked to share, and shares nothing with a neighbour, is told once why."""

import argparse
import functools
import random

import pytest
from torch.utils import data

from forked import in_step, noted, together
from harness import potluck
from potluck import DataLoader
from samples import Samples


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class Configured(Samples):
    def __init__(self, **settings):
        super().__init__()
        self.args = argparse.Namespace(**settings)

    def __getitem__(self, index):
        return index, self.args.size


def seed_worker(worker, base):
    random.seed(base + worker)


def half(number):
    return data.Subset(Samples(400), range(number, 400, 2))


APART = {
    "dataset.width: 16 against 17. Make that the same": lambda n: {
        "dataset": Samples(width=16 + n)
    },
    "dataset.args.size: 8 against 9": lambda n: {"dataset": Configured(size=8 + n, lr=n)},
    'order=: "any" against "fixed". If the order': lambda n: {"shuffle": not n},
    "Subset(Wrapper(whole), indices)": lambda n: {"dataset": Wrapper(half(n))},
    "Splits of one dataset share": lambda n: {"dataset": half(n), "shuffle": False},
    'pass order="any"': lambda n: {
        "shuffle": None,
        "sampler": data.WeightedRandomSampler([1] * 200, 200),
        "seed": n,
    },
}
ALIKE = [
    lambda n: {"dataset": Configured(size=8, lr=n)},
    lambda n: {"worker_init_fn": functools.partial(seed_worker, base=n)},
]


def make(**options):
    defaults = {"dataset": Samples(), "batch_size": 8, "shuffle": True, "num_workers": 1}
    return DataLoader(share="s", **defaults | options)


@pytest.mark.lengthy
@pytest.mark.parametrize("reason", APART)
def test_the_warning_and_status_give_one_reason(reason):
    def job(number, meet):
        loader = make(**APART[reason](number))
        with noted() as warnings:
            for _ in range(3):
                in_step(loader, meet)
        status = potluck("status")
        meet()
        return warnings, status

    (first, status), (second, _) = together(job)
    assert len(first) == len(second) == 1
    assert reason in first[0] and reason in status


@pytest.mark.parametrize("options", ALIKE)
def test_what_the_dataset_never_reads_does_not_matter(options):
    def job(number, meet):
        loader = make(**options(number))
        with noted() as warnings:
            in_step(loader, meet)
        return loader.stats().hits, warnings

    (hits, warnings), (other_hits, other_warnings) = together(job)
    assert hits + other_hits > 100 and warnings == other_warnings == []


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_jobs_other_loader_is_no_neighbour(jobs):
    def job(number, meet):
        training, validation = make(), make(dataset=Samples(90), shuffle=False)
        with noted() as warnings:
            for _ in range(2):
                in_step(training, meet)
                in_step(validation, meet)
        return warnings

    assert together(job, jobs) == [[]] * jobs
