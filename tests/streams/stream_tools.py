"""Streams that count their work, and loaders over them that begin with one seed."""

import itertools
import os
import random
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils import data

from potluck import DataLoader

WORKERS = 2
START = 64
"""A worker reads this many rows of its lane itself."""


class Stream(data.IterableDataset):
    """Sample `i` is `i` and an array: a draw from each global generator, and `width` numbers."""

    def __init__(self, folder, length=1200, width=4):
        self.folder, self.length, self.width = str(folder), length, width

    def indices(self):
        worker = data.get_worker_info()
        return range(worker.id, self.length, worker.num_workers)

    def __iter__(self):
        return map(self.sample, self.indices())

    def sample(self, index):
        with open(Path(self.folder, "calls"), "ab") as log:
            log.write(b".")
        draws = random.random(), np.random.rand(), torch.rand(()).item()
        return index, np.append(draws, np.full(self.width, index))


class Stateful(Stream):
    done = resumes_at = 0

    def __iter__(self):
        self.done, self.resumes_at = self.resumes_at, 0
        for index in self.indices()[self.done :]:
            self.done += 1
            yield self.sample(index)

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.resumes_at = state["done"]


def _seeded(cls, dataset, batch_size, options):
    generator = torch.Generator().manual_seed(7)
    return cls(dataset, batch_size, **{"num_workers": WORKERS, "generator": generator} | options)


def shared(dataset, batch_size=16, **options):
    return _seeded(DataLoader, dataset, batch_size, {"share": "s"} | options)


def torchs(dataset, batch_size=16, **options):
    return _seeded(data.DataLoader, dataset, batch_size, options)


def plain(value):
    """Data that is equal only if the types, layouts and values of the batches are."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.stride(), value.tolist()
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.strides, value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


def read(batches, count=None):
    return [plain(batch) for batch in itertools.islice(batches, count)]


def listed(samples):
    return [index for index, *_ in samples], np.stack([sample[1] for sample in samples])


def new_calls(folder):
    """How many samples were made since this was last asked."""
    log = Path(folder, "calls")
    count = log.stat().st_size if log.exists() else 0
    log.unlink(missing_ok=True)
    return count


def iterate(loader):
    """An iterator whose first batch has been read, that batch, and the iterator's workers."""
    before = set(psutil.Process().children())
    batches = iter(loader)
    first = read(batches, 1)
    forks = [it for it in psutil.Process().children() if it not in before]
    own = psutil.Process(os.getpid()).cmdline()
    return batches, first, [it for it in forks if it.status() != "zombie" and it.cmdline() == own]
