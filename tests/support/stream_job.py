"""A job that reads a finite stream pass after pass, and reports every batch that it gets."""

import hashlib
import json
import multiprocessing
import os
import random
import time
from typing import NamedTuple

import numpy as np
import torch

import potluck
import samples

QUORUM = 3
"""A heat begins when so many of a stream's jobs wait for it. Left to themselves they would drift
apart and seldom share, and if they waited for everyone, none would ever be late."""
SEEDS = 2
"""The heats take turns with these, so the window holds rows of a seed that nobody may take."""


class Plain(torch.utils.data.IterableDataset):
    """Each sample draws from all three global generators. The lanes differ in length."""

    def __init__(self, delay):
        self.delay = delay

    def __iter__(self):
        return map(self._sample, range(self._length()))

    def _length(self):
        return 300 + 37 * torch.utils.data.get_worker_info().id

    def _sample(self, row):
        if self.delay:
            time.sleep(self.delay)
        lane = torch.utils.data.get_worker_info().id
        return lane, row, random.getrandbits(62), torch.rand(2), np.random.random(1024)


class Stateful(Plain):
    def __init__(self, delay):
        super().__init__(delay)
        self.row = 0

    def __iter__(self):
        while self.row < self._length():
            self.row += 1
            yield self._sample(self.row - 1)
        self.row = 0

    def state_dict(self):
        return {"row": self.row}

    def load_state_dict(self, state):
        self.row = state["row"]


def stack_and_scribble(rows):
    """A collate function that ruins its input afterwards, which no other job may notice."""
    batch = samples.stack(rows)
    for *_, noise, payload in rows:
        noise[:], payload[:] = 0, 0
    return batch


class Kind(NamedTuple):
    stream: type
    batch_size: int
    collate_fn: object = None
    persistent_workers: bool = False
    drop_last: bool = False

    def loader(self, loader_class, delay, **more):
        options = self._asdict() | {"num_workers": 2, "generator": torch.Generator()}
        return loader_class(options.pop("stream")(delay), **options, **more)

    @property
    def passes_of_workers(self):
        return 2 if self.persistent_workers else 1


def digest(batch):
    """It covers the types, the shapes and every byte."""
    found = hashlib.sha1(type(batch).__name__.encode())
    for column in batch:
        found.update(f"{type(column)} {column.dtype} {column.shape}".encode())
        found.update(np.asarray(column).tobytes())
    return found.hexdigest()


def note(report, *event):
    """Each line is one write, so it is whole whoever else writes, and outlives a kill."""
    with open(report, "ab", buffering=0) as file:
        file.write(json.dumps(event).encode() + b"\n")


def read_passes(kind, report, waiting_list):
    """Read one pass in each heat, until there is a file REPORT.stop."""
    loader, heat, number = None, 0, 0
    while heat := _next_heat(heat, waiting_list, f"{report}.stop"):
        # Only workers with the same past can share, so all jobs renew theirs in the same heats.
        number = (number + 1) % kind.passes_of_workers if loader is not None and heat % 2 else 0
        if not number:
            if loader is None or kind.persistent_workers:
                # The window holds about half a pass, so a job that is held up falls out of it.
                loader = kind.loader(potluck.DataLoader, 0.002, share="streams", window="3MiB")
            loader.generator.manual_seed(seed := heat % SEEDS)
        note(report, "pass", seed, number)
        try:
            _read_pass(loader, report)
            note(report, "end")
        except potluck.errors.Internal as error:
            note(report, "error", str(error))
            loader = None
    note(report, "done")
    return True


def _next_heat(last, waiting_list, stop_file):
    """The number of a heat after `last`, or None if the job is to stop. Each wait adds a byte."""

    def newest():
        return waiting_list.stat().st_size // QUORUM

    if newest() == last:
        with open(waiting_list, "ab") as file:
            file.write(b".")
    while not os.path.exists(stop_file):
        if (heat := newest()) > last:
            return heat
        time.sleep(0.01)
    return None


def _read_pass(loader, report):
    batches, hits = iter(loader), loader.stats().hits
    note(report, "workers", [child.pid for child in multiprocessing.active_children()])
    for batch in batches:
        before, hits = hits, loader.stats().hits
        note(report, "batch", digest(batch), int(batch[0][0]), hits - before)
        # A batch belongs to its trainer, so no other trainer may notice this.
        np.asarray(batch[-1]).fill(-1)
