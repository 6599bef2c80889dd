"""TensorSocket, as shipped and with hooks that pass shared memory.

It is built for CUDA, and on a CPU it sends each batch's bytes to every trainer. The hooks avoid
that, but trainers then see each other's writes, and the producer overwrites a batch that is kept.
"""

import functools
import os
import time

import torch

from .. import datasets
from ..job import BATCH, CORES

TRAINERS_HOLD_DATA = False
# One long epoch, since it waits for a heartbeat between two.
_EPOCH_ITEMS = 10**8


def _pack(tensors):
    def handle(tensor):
        descriptor, size = tensor.untyped_storage()._share_fd_cpu_()
        file = f"/proc/{os.getpid()}/fd/{descriptor}", size, tensor.dtype
        return file, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()

    return tuple(map(handle, tensors))


@functools.cache
def _mapped(path, size, dtype):
    return torch.from_file(path, shared=True, size=size // dtype.itemsize, dtype=dtype)


def _unpack(handles):
    return tuple(_mapped(*file).as_strided(*layout) for file, *layout in handles)


def serve(job, announce):
    from tensorsocket import TensorProducer  # Importing it reconfigures logging.

    dataset = datasets.build(job)
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size=job.batch_size,
        sampler=torch.utils.data.RandomSampler(dataset, num_samples=_EPOCH_ITEMS),
        num_workers=0 if job.is_ready_made else CORES,
    )
    hooks = {"pack_fn": _pack} if job.loader == "tensorsocket-shm" else {}
    producer = TensorProducer(loader, rubber_band_pct=0, producer_batch_size=job.setting, **hooks)
    announce()
    # A trainer that joins late, or misses one heartbeat on a busy host, waits for the next epoch.
    while len(producer.hb.consumers) < job.trainers:
        time.sleep(0.01)
    producer.hb.caller.stop()
    for _ in producer:
        pass


def open_loader(job, _dataset, _number):
    from tensorsocket import TensorConsumer

    hooks = {"unpack_fn": _unpack} if job.loader == "tensorsocket-shm" else {}
    return TensorConsumer(batch_size=BATCH, **hooks)
