"""`pin_memory`: rows are copied straight into page-locked buffers.

Each buffer comes from torch's pinned allocator and is used once. That allocator knows which
asynchronous copies still read a buffer, and reuses it only after them.
"""

import sys
from typing import Any

import numpy as np

from potluck import _native
from potluck._log import warn
from potluck._samples.decode import Piece


def can_pin(loader: Any) -> bool:
    if not loader.pin_memory:
        return False
    if loader.pin_memory_device:
        warn("pin_memory_device is deprecated in torch; the current accelerator is used")
    if not sys.modules["torch"].accelerator.is_available():
        warn("pin_memory is set, but there is no accelerator, so batches are not pinned")
        return False
    return True


def pinned(batch: Any) -> Any:
    """Pin whatever is not pinned yet: the first batches, and what travelled pickled."""
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(batch)  # type: ignore[no-untyped-call]


def lend_buffers(session: _native.Session, like: list[Piece], batches: int, ahead: int) -> None:
    """Give the session buffers for `batches` more batches of this shape."""
    torch = sys.modules["torch"]
    dense = [memory for _, _, columns in like for memory, lengths in columns if lengths is None]
    for size in [len(np.asarray(memory)) for memory in dense] * batches:
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        session.lend_memory(buffer.data_ptr(), size, buffer, ahead * len(dense))
