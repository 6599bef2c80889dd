"""Checks the options of this package, and turns seconds into whole nanoseconds."""

import numbers
import time
from collections.abc import Iterable
from typing import Any, Protocol

from potluck.errors import InvalidArgument

_FOR_EVER = 2**62


class Clock(Protocol):
    def now(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


class Stopwatch:
    """Nanoseconds since it was made, by `clock` or else by the system."""

    def __init__(self, clock: Clock | None) -> None:
        self._now = time.monotonic if clock is None else clock.now
        self._start = round(self._now() * 1e9)

    def elapsed(self) -> int:
        return max(0, round(self._now() * 1e9) - self._start)


def nanoseconds(name: str, seconds: Any) -> int:
    if not isinstance(seconds, numbers.Real) or not float(seconds) >= 0:
        raise InvalidArgument(f"{name} must be 0 or more seconds, not {seconds!r}")
    return round(min(float(seconds) * 1e9, _FOR_EVER))


def batch_options(
    max_batch_size: int,
    batch_timeout: float,
    max_enqueued_batches: int,
    allowed_batch_sizes: Iterable[int] | None,
    split: bool,
) -> tuple[int, int, int, list[int], bool]:
    """The options as the native scheduler takes them. It checks how they fit together."""
    sizes = () if allowed_batch_sizes is None else allowed_batch_sizes
    return (
        _count("max_batch_size", max_batch_size),
        nanoseconds("batch_timeout", batch_timeout),
        _count("max_enqueued_batches", max_enqueued_batches),
        [_count("each of allowed_batch_sizes", size) for size in sizes],
        bool(split),
    )


def _count(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or not 0 < int(value) < 2**32:
        raise InvalidArgument(f"{name} must be a positive integer below 2**32, not {value!r}")
    return int(value)
