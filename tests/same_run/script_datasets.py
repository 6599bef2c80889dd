"""Datasets whose samples show everything that they were made from."""

import random
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

GLOBAL_DRAWS = {
    "random": lambda: random.getrandbits(60),
    "numpy": lambda: int(np.random.randint(1 << 60)),
    "torch": lambda: int(torch.randint(1 << 60, ())),
}
HELD_DRAWS = {
    "held random": (lambda: random.Random(5), lambda own: own.random()),
    "held numpy": (lambda: np.random.default_rng(5), lambda own: own.random()),
    "held torch": (
        lambda: torch.Generator().manual_seed(5),
        lambda own: torch.rand((), generator=own).item(),
    ),
}


class Editable:
    """The script edits `level` and `length`, and rewrites the file of labels."""

    def __init__(self, spec, label_file):
        self.name, self.length, self.draws = spec.name, spec.length, spec.draws
        self.labels, self.label_file = spec.labels, str(label_file) if spec.labels else None
        self.level, self.label = 0, None

    def read_label(self):
        if self.labels is None:
            return 0
        if self.labels == "read each time":
            return int(Path(self.label_file).read_text())
        if self.label is None:
            self.label = int(Path(self.label_file).read_text())
        return self.label


class Telling(Editable):
    """A sample has a field for each trait, so that a difference names its cause."""

    def __init__(self, spec, label_file):
        super().__init__(spec, label_file)
        self.traits, self.calls, self.recent = spec.traits, 0, []
        self.held = {name: HELD_DRAWS[name][0]() for name in spec.draws if name in HELD_DRAWS}

    def sample(self, index):
        sample = {"index": index, "level": self.level}
        if self.labels:
            sample["label"] = self.read_label()
        for name in self.draws:
            own = self.held.get(name)
            sample[name] = GLOBAL_DRAWS[name]() if own is None else HELD_DRAWS[name][1](own)
        if "worker" in self.traits and (worker := data.get_worker_info()):
            sample["worker"] = np.array([worker.id, worker.num_workers, worker.seed])
        if "counter" in self.traits:
            sample["counter"] = self.calls = self.calls + 1
        if "mosaic" in self.traits:
            self.recent = [*self.recent[-7:], index]
            sample["mosaic"] = random.choice(self.recent)
        # The error comes last, so that the draws and the history of a failed sample count.
        if "raises" in self.traits and index % 11 == 5:
            raise ValueError(f"sample {index} is damaged")
        return sample


class Rows(Telling, data.Dataset):
    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)


class BatchedRows(Rows):
    def __getitems__(self, indices):
        return [{**self.sample(index), "together": len(indices)} for index in indices]


class Stream(Telling, data.IterableDataset):
    """Each further worker has a longer share, so the workers end at different times."""

    def __iter__(self):
        worker = data.get_worker_info()
        number, count = (worker.id, worker.num_workers) if worker else (0, 1)
        for index in range(number, self.length + 9 * number, count):
            yield self.sample(index)


class Stamped(Editable, data.Dataset):
    """Jobs can share this one. Two samples with one stamp are one prepared copy."""

    COLUMNS = ("index", "stamp", "level", "label", "partner")

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        # A sample that costs nothing would not be worth sharing.
        time.sleep(0.0002)
        stamp = GLOBAL_DRAWS[self.draws[0]]()
        return np.array([index, stamp, self.level, self.read_label(), self.partner(index)])

    def partner(self, index):
        return index


class StampedMosaic(Stamped):
    def __init__(self, spec, label_file):
        super().__init__(spec, label_file)
        self.recent = []

    def partner(self, index):
        self.recent.append(index)
        del self.recent[:-16]
        return random.choice(self.recent)


KINDS = {kind.__name__: kind for kind in (Rows, BatchedRows, Stream, Stamped, StampedMosaic)}
