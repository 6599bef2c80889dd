"""TensorSocket, as shipped and with hooks that pass shared memory.

It is built for CUDA, and on a CPU it sends each batch's bytes to every trainer. The hooks avoid
that, but trainers then see each other's writes, and the producer overwrites a batch that is kept.
"""

import functools
import os

import torch

from .. import datasets
from ..job import BATCH, CORES, MIB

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

    # Without this variable it makes malloc map fresh pages for every batch.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(32 * MIB)
    dataset = datasets.build(job)
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size=job.batch_size,
        sampler=torch.utils.data.RandomSampler(dataset, num_samples=_EPOCH_ITEMS),
        num_workers=0 if job.is_ready_made else CORES,
    )
    hooks = {"pack_fn": _pack} if job.loader == "tensorsocket-shm" else {}
    producer = TensorProducer(loader, rubber_band_pct=0, producer_batch_size=job.setting, **hooks)
    # A trainer that misses one heartbeat on a busy host, or joins late, would lose the whole epoch.
    producer.hb.handle_heart_failure = lambda _heart: None
    announce()
    while len(producer.hb.consumers) < job.trainers:
        # ZeroMQ subscribes to a new peer only inside a call. A lost answer is a stall.
        producer.ack_socket.poll(10)
    for _ in producer:
        pass


def open_loader(job, _dataset, _number):
    from tensorsocket import TensorConsumer

    hooks = {"unpack_fn": _unpack} if job.loader == "tensorsocket-shm" else {}
    return TensorConsumer(batch_size=BATCH, **hooks)
