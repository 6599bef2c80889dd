"""What sharing gains folds, splits and samplers, and samples that vary in shape.

    python benchmarks/sweeps.py [splits] [ragged]

The contenders of each figure take turns, and a figure is the median of the turns.
"""

import logging
import multiprocessing
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

import potluck
from parts import chosen
from potluck._commands.demo.display import table

TURNS = 3
JOBS, SAMPLES, EPOCHS = 5, 10_000, 2
_FORK = multiprocessing.get_context("fork")


def in_processes(job, count):
    """What `job(number, barrier)` returns in each of so many processes."""
    barrier, results = _FORK.Barrier(count), _FORK.SimpleQueue()

    def run(number):
        torch.manual_seed(time.time_ns() + number)
        results.put(job(number, barrier))

    processes = [_FORK.Process(target=run, args=(number,)) for number in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0
    return [results.get() for _ in processes]


class Tallied:
    """The size of the file `tally` counts the samples that all processes have prepared."""

    def __init__(self, tally):
        self.tally = tally

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        with open(self.tally, "ab", buffering=0) as tally:
            tally.write(b".")
        return np.sin(np.arange(40_000, dtype=np.float32) + np.random.rand())[:4096].copy(), index


def fold(base, number):
    own = [index for index in range(SAMPLES) if index % JOBS != number]
    return {"dataset": data.Subset(base, own), "shuffle": True}


def random_split(base, number):
    own, _ = data.random_split(base, [0.8, 0.2], torch.Generator().manual_seed(number))
    return {"dataset": own, "shuffle": True}


def weighted(base, _):
    sampler = data.WeightedRandomSampler(np.arange(SAMPLES) % 3 + 1, SAMPLES)
    return {"dataset": base, "sampler": sampler, "order": "any"}


def reuse(arguments):
    """Samples delivered for each one prepared, the audit's included."""

    def job(number, barrier):
        options = arguments(Tallied(tally), number)
        with potluck.DataLoader(batch_size=32, num_workers=1, share="splits", **options) as loader:
            barrier.wait()
            return sum(len(indices) for _ in range(EPOCHS) for _, indices in loader)

    with tempfile.TemporaryDirectory() as scratch:
        tally = Path(scratch, "tally")
        return sum(in_processes(job, JOBS)) / tally.stat().st_size


def splits():
    yield "five jobs", "delivered for each sample prepared", "ideal", "share of the ideal"
    for arguments in (fold, random_split, weighted):
        held = [
            getattr(arguments(range(SAMPLES), n)["dataset"], "indices", ()) for n in range(JOBS)
        ]
        ideal = sum(map(len, held)) / len(set().union(*held)) if held[0] else JOBS
        measured = statistics.median(reuse(arguments) for _ in range(TURNS))
        yield arguments.__name__, f"{measured:.2f}", f"{ideal:.2f}", f"{measured / ideal:.0%}"


class Ready:
    """Its samples cost almost nothing to make, so that transport is measured."""

    def __init__(self, make):
        self.samples = [make(np.random.default_rng(seed)) for seed in range(16)]

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        # A new tensor each time, as from any real dataset. torch would share a held one for free.
        return as_tensors(self.samples[index % 16])


def as_tensors(sample):
    if isinstance(sample, tuple):
        return tuple(map(torch.from_numpy, sample))
    return torch.from_numpy(sample) if isinstance(sample, np.ndarray) else sample


def detection(rng):
    return np.ones((3, *rng.integers(450, 550, 2)), "f4"), np.ones((rng.integers(1, 20), 4), "f4")


def regroup(samples):
    return tuple(zip(*samples, strict=True))


def audio(rng):
    return np.ones(rng.integers(2 * 16_000, 9 * 16_000), "f4")


def tokens(rng):
    return rng.integers(50_000, size=rng.integers(20, 220)).tolist()


def pad_lists(samples):
    longest = max(map(len, samples))
    return torch.tensor([row + [0] * (longest - len(row)) for row in samples])


def rate(make_loader, jobs, seconds=2):
    """Batches a second, for all jobs together."""

    def job(_, barrier):
        batches = iter(make_loader())
        next(batches)
        barrier.wait()
        # The first span warms up. The second ends with a batch, so that none counts in part.
        for _ in range(2):
            began, count = time.monotonic(), 0
            while time.monotonic() - began < seconds:
                next(batches)
                count += 1
        measured = count / (time.monotonic() - began)
        # The others must not have the cores to themselves for the end of their span.
        with finished.get_lock():
            finished.value += 1
        while finished.value < jobs:
            next(batches)
        return measured

    finished = _FORK.Value("i")
    return sum(in_processes(job, jobs))


def ragged():
    yield "over DataLoader", "unshared", "share=, alone", "alone over unshared", "four jobs"
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    for make, size, collate in [(detection, 8, regroup), (audio, 32, pad), (tokens, 64, pad_lists)]:
        options = {"batch_size": size, "shuffle": True, "num_workers": 2, "collate_fn": collate}
        stock = partial(data.DataLoader, Ready(make), **options)
        unshared = partial(potluck.DataLoader, Ready(make), **options)
        shared, turns = partial(unshared, share="ragged"), []
        for _ in range(TURNS):
            peer, plain, alone = (rate(each, 1) for each in (stock, unshared, shared))
            turns.append(
                (plain / peer, alone / peer, alone / plain, rate(shared, 4) / rate(stock, 4))
            )
        yield make.__name__, *(f"{statistics.median(each):.2f}" for each in regroup(turns))


def main():
    parts = chosen(__doc__, splits, ragged)
    torch.set_num_threads(1)
    logging.getLogger("potluck").setLevel("ERROR")
    for part in parts:
        print(table(list(part())), flush=True)


if __name__ == "__main__":
    main()
