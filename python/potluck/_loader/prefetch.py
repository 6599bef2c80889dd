"""How many batches a trainer asks for ahead of time."""

import time
from collections.abc import Callable

from potluck._loader.plan import Workers
from potluck._support.messages import Piece

# A loop that takes hundreds of batches a second spends its time waking other processes. So it
# prefetches more, up to the least of the three limits below, and asks for many batches at once.
_FAST_PER_SECOND = 120
_EXTRA_SECONDS = 0.25
_EXTRA_BYTES = 2 << 20
_EXTRA_BATCHES = 128
_MEASURED_BATCHES = 64


class Prefetch:
    def __init__(
        self, workers: Workers, may_deepen: Callable[[], bool], may_prefetch: bool = True
    ) -> None:
        # One more than is prefetched: the batch that is about to be returned.
        self.least = workers.prefetch_factor * (workers.count or 1) * may_prefetch + 1
        self.most = self._refill_below = self.least
        self._is_default, self._may_deepen = workers.prefetch_factor == 2, may_deepen
        self._batches, self._since = 0, time.monotonic()

    def room(self, asked_for: int) -> int:
        return self.most - asked_for if asked_for < self._refill_below else 0

    def note(self, pieces: list[Piece]) -> None:
        """Count a batch that has arrived."""
        self._batches += 1
        if self._batches < _MEASURED_BATCHES or not self._is_default:
            return
        before, self._since, self._batches = self._since, time.monotonic(), 0
        rate = _MEASURED_BATCHES / (self._since - before)
        size = sum(memory.nbytes for piece in pieces for memory in piece.columns)
        extra = int(min(_EXTRA_SECONDS * rate, _EXTRA_BYTES / (size + 1), _EXTRA_BATCHES))
        extra = extra if extra >= 8 and rate >= _FAST_PER_SECOND and self._may_deepen() else 0
        self.most, self._refill_below = self.least + extra, self.least + extra // 2
