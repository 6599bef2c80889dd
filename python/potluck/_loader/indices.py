"""Sets of indices, as arrays and as bitmaps."""

from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices: TypeAlias = NDArray[np.uint32]
MAX_SHUFFLED = 1 << 30
"""The largest dataset that can be read under `order="any"`: its bitmaps must fit a message."""


def shuffled(indices: Indices, seed: int) -> Indices:
    """Sort by a hash (SplitMix64), which no release of NumPy or torch can change."""
    keys = indices.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return indices[np.argsort(keys ^ (keys >> np.uint64(31)))]


def is_among(indices: Indices, others: ArrayLike) -> NDArray[np.bool_]:
    return np.isin(indices, np.asarray(others, np.uint32), kind="table")


def without(indices: Indices, others: ArrayLike) -> Indices:
    return indices[~is_among(indices, others)] if np.size(others) else indices


def to_bitmap(indices: Indices) -> bytes:
    present = np.zeros(int(indices.max()) + 1 if len(indices) else 0, bool)
    present[indices] = True
    return np.packbits(present, bitorder="little").tobytes()


def from_bitmap(bitmap: bytes) -> Indices:
    present = np.unpackbits(np.frombuffer(bitmap, np.uint8), bitorder="little")
    return np.flatnonzero(present).astype(np.uint32)
