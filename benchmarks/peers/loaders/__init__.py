"""The loaders that are compared. Each has a module with these names:

TRAINERS_HOLD_DATA                   whether a trainer builds the dataset
open_loader(job, dataset, number)    an iterable of batches, each a sequence of arrays
serve(job, announce)                 optional: starts the server, calls `announce()` once trainers
                                     may connect, and returns what must be kept alive
"""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass

from ..job import CORES


@dataclass(frozen=True)
class Loader:
    title: str
    module: str
    framework: str
    setting: str
    """What `Job.setting` means to it."""
    candidates: Callable
    """The settings worth trying for a job."""


def _worker_counts(job):
    even = math.ceil(CORES / job.trainers)
    if job.is_ready_made:
        # With no worker nothing would be transported.
        return sorted({1, even, even + 1} if job.trainers == 1 else {1, even})
    if job.data.startswith("tensors"):
        return sorted({0, 1, even})
    return [even, even + 1, 2 * even] if job.trainers == 1 else [even - 1, even]


def _lent_worker_counts(job):
    return [math.ceil(CORES / job.trainers)] if job.shared else _worker_counts(job)


def _batches_per_message(job):
    return [32] if job.data == "small" else [2]


LOADERS = {
    "potluck": Loader("Potluck", "potluck_local", "torch", "workers each", _lent_worker_counts),
    "potluck-remote": Loader(
        "Potluck, remote", "potluck_remote", "torch", "workers", lambda job: sorted({1, CORES})
    ),
    "torch": Loader("torch DataLoader", "torch_loader", "torch", "workers each", _worker_counts),
    "tf.data": Loader(
        "tf.data service", "tf_service", "tensorflow", "workers", lambda job: sorted({1, CORES})
    ),
    "tensorsocket": Loader(
        "TensorSocket", "tensor_socket", "torch", "batches a message", _batches_per_message
    ),
    "tensorsocket-shm": Loader(
        "TensorSocket, shared memory (unsafe)",
        "tensor_socket",
        "torch",
        "batches a message",
        _batches_per_message,
    ),
    "ray": Loader("Ray object store", "ray_store", "ray", "actors", lambda job: [CORES]),
    "memcpy": Loader("one core's memcpy", "memcpy", "torch", "", lambda job: [0]),
}


def module(name):
    return importlib.import_module(f".{LOADERS[name].module}", __package__)
