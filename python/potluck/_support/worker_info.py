"""What a worker knows about itself."""

import sys
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_info: WorkerInfo | None = None

is_probing = False
"""Whether samples must repeat bit for bit. A shared model then gives each call its own batch."""
has_called_model = False
"""Whether samples may come from a shared model, whose floats depend a little on its batches."""
tally_number = 0
"""Names the loader that this process prepares samples for, if `potluck run` keeps a tally of it."""


def get_worker_info() -> Any:
    """In a worker, its `id`, `num_workers`, `seed` and `dataset`. Elsewhere None.

    `torch.utils.data.get_worker_info` says the same; this one works without torch.
    """
    data = sys.modules.get("torch.utils.data")
    return (data and data.get_worker_info()) or _info


def set_worker_info(number: int, num_workers: int, seed: int, dataset: Any) -> None:
    global _info
    _info = WorkerInfo(number, num_workers, seed, dataset)
    if sys.modules.get("torch"):
        from torch.utils.data._utils import worker

        worker._worker_info = worker.WorkerInfo(**vars(_info))
