"""Where a worker's answers go."""

import itertools
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from potluck._samples.encode import Encoded, column_sizes
from potluck._support.messages import Cause, Notes, Piece, Reserved

_ALIGNMENT = 64


class Link(Protocol):
    """`Any` stands for memory that NumPy can view."""

    def progress(self) -> Any: ...

    def gather(self) -> list[Piece] | None: ...

    def reserve(
        self, rows: int, schema: bytes, columns: list[int | list[int]]
    ) -> Reserved | None: ...

    def finish(self, failure: Cause | None, notes: Notes) -> None: ...


class Written(NamedTuple):
    """A block that can be written again. A hub's memory outlives the hub while it is mapped."""

    rows: int
    schema: bytes
    widths: list[int | list[int]]
    memory: NDArray[np.uint8]
    starts: list[int]

    def write(self, block: NDArray[np.uint8], starts: list[int]) -> None:
        sizes = column_sizes(self.rows, self.widths)
        for size, start, old in zip(sizes, starts, self.starts, strict=True):
            block[start : start + size] = self.memory[old : old + size]


def private_block(rows: int, widths: list[int | list[int]]) -> tuple[NDArray[np.uint8], list[int]]:
    """Memory of this process's own for a block, and where each column starts in it."""
    padded = (size + -size % _ALIGNMENT for size in column_sizes(rows, widths))
    *starts, end = itertools.accumulate(padded, initial=0)
    return np.empty(end, np.uint8), starts


def write(link: Link, block: Encoded | Written) -> Written | None:
    """Make these rows the block of the current task."""
    if not block.rows:
        return None
    if reserved := link.reserve(block.rows, block.schema, block.widths):
        memory, starts = np.asarray(reserved.memory), reserved.starts
    else:
        # The hub is gone. The stream may reuse its samples' memory, so they are still copied.
        memory, starts = private_block(block.rows, block.widths)
    block.write(memory, starts)
    return Written(block.rows, block.schema, block.widths, memory, starts)
