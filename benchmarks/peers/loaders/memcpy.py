"""Not a loader, but the limit of one: a single copy of each batch into reused shared memory."""

import mmap

import numpy as np

TRAINERS_HOLD_DATA = True


def open_loader(_job, dataset, _number):
    source = dataset.batch.reshape(-1)
    target = np.frombuffer(mmap.mmap(-1, source.nbytes), np.uint8)
    while True:
        np.copyto(target, source)
        yield (target[:1],)
