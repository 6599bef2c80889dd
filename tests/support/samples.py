"""A dataset whose samples can be checked, counted, told apart and made to fail."""

import ctypes
import os
import random
import time
from pathlib import Path

import numpy as np

ADMISSION = 64
"""The rows that a job makes again as it joins. In fixed order they are first made for that."""


class Samples:
    """Sample `i` is `(i, copy, payload)`. `copy` is random, and the payload repeats their sum.

    `traps` maps an index to "raise", "crash" or "hang". With " once", only the first process to
    reach it is caught. `folder` holds that mark, and one byte in `calls` for each call.

    A file in `quirks` that is named after a trainer's process id acts on that trainer's workers
    alone, unseen by any fingerprint. It holds a trap for every sample, or "differ".
    """

    def __init__(self, length=200, width=16, delay=0.0, folder=None, traps=None, quirks=None):
        self.length, self.width, self.delay = length, width, delay
        self.folder, self.traps = folder and str(folder), traps or {}
        self.quirks = quirks

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.folder:
            with open(Path(self.folder, "calls"), "ab") as calls:
                calls.write(b".")
        if index in self.traps:
            self._spring(index, *self.traps[index].split())
        if self.delay:
            time.sleep(self.delay)
        quirk = self.quirks and Path(self.quirks, str(os.getppid()))
        quirk = quirk.read_text() if quirk and quirk.exists() else None
        if quirk and quirk != "differ":
            self._spring(index, quirk)
        copy = random.getrandbits(62)
        return index, copy, np.full(self.width, index + copy + (quirk == "differ"))

    def _spring(self, index, trap, once=None):
        if once:
            try:
                os.symlink(str(os.getpid()), Path(self.folder, f"caught-{index}"))
            except FileExistsError:
                return
        if trap == "raise":
            raise LookupError(f"no such sample: {index}")
        if trap == "crash":
            ctypes.string_at(0)
        time.sleep(3600)


def calls(folder):
    return Path(folder, "calls").stat().st_size


def rows_of(batch):
    """The `(index, copy)` pairs of a batch, after checking every byte of it."""
    indices, copies, payload = map(np.asarray, batch)
    assert (indices + copies == payload.T).all(), "a batch is corrupt"
    return list(zip(indices.reshape(-1).tolist(), copies.reshape(-1).tolist(), strict=True))


def one_pass(loader):
    return [row for batch in loader for row in rows_of(batch)]


def indices_of(rows):
    return [index for index, _ in rows]


def assert_exact(passes, length):
    """Each pass has each index once, and no prepared copy comes twice."""
    assert passes
    for rows in passes:
        assert sorted(indices_of(rows)) == list(range(length))
    assert len({copy for rows in passes for _, copy in rows}) == length * len(passes)


def stack(samples):
    return tuple(map(np.stack, zip(*samples, strict=True)))


def stack_and_scribble(samples):
    """A collate function that ruins its input afterwards, as an in-place mixup would."""
    batch = stack(samples)
    for _, _, payload in samples:
        payload[:] = 0
    return batch
