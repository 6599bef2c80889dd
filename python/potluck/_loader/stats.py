"""What a loader has done so far."""

import array
from dataclasses import dataclass

import numpy as np

_CORRELATION_SAMPLES = 20_000


@dataclass
class Stats:
    delivered: int = 0
    """Samples that `next()` has returned."""
    prepared: int = 0
    """Samples that the whole feed has prepared, for any trainer."""
    hits: int = 0
    """Delivered samples that were prepared for another trainer."""
    misses: int = 0
    """Delivered samples that were prepared for this one."""
    skipped: int = 0
    """Samples that failed and were substituted, or that were passed over in an endless stream."""
    waited_seconds: float = 0.0
    """Time that the training loop spent in `next()`."""
    correlation: float | None = None
    """Of a sample's position in the last two complete passes: 0 if they are independent, 1 if
    they have one order. None before there are two."""


class Positions:
    """Where an even selection of indices stood in one pass."""

    def __init__(self, log: "array.array[int]", dataset_length: int) -> None:
        order = np.asarray(log)
        self._places = np.flatnonzero(order % (dataset_length // _CORRELATION_SAMPLES + 1) == 0)
        self._indices = order[self._places]

    def correlation(self, other: "Positions") -> float | None:
        common, mine, theirs = np.intersect1d(self._indices, other._indices, return_indices=True)
        if len(common) < 2:
            return None
        return float(np.corrcoef(self._places[mine], other._places[theirs])[0, 1])
