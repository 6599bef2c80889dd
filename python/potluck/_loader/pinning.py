"""`pin_memory`: rows are copied straight into page-locked buffers.

Each buffer comes from torch's pinned allocator and is used once. That allocator knows which
asynchronous copies still read a buffer, and reuses it only after them.
"""

import sys
from typing import Any

from potluck import _native
from potluck._loader.plan import Plan
from potluck._support.log import warn
from potluck._support.messages import Piece


def can_pin(plan: Plan) -> bool:
    if not plan.pin_memory:
        return False
    if plan.pin_memory_device:
        warn("pin_memory_device is deprecated in torch; the current accelerator is used")
    torch = sys.modules["torch"]
    # torch has `accelerator` only from 2.6 on.
    if not getattr(torch, "accelerator", torch.cuda).is_available():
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
    dense = [
        m for p in like for m, lengths in zip(p.columns, p.lengths, strict=True) if not lengths
    ]
    for size in [memory.nbytes for memory in dense] * batches:
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        session.lend_memory(buffer.data_ptr(), size, buffer, ahead * len(dense))
