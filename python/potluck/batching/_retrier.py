"""Tries a full queue again, by the same rule as the client of a shared model."""

import time
from typing import Any, Protocol

from potluck._native import retry_pause
from potluck.batching._options import Clock, Stopwatch, nanoseconds
from potluck.errors import Unavailable


class Scheduler(Protocol):
    def schedule(self, task: Any, /) -> Any: ...
    @property
    def num_enqueued(self) -> int: ...
    @property
    def capacity(self) -> int: ...
    @property
    def max_task_size(self) -> int: ...


class Retrier:
    """A scheduler that tries `scheduler` every `delay` seconds, for up to `max_time`.

    Only `Unavailable` is retried. A `clock` has `now()` and `sleep(seconds)`.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        max_time: float = 0.01,
        delay: float = 0.0001,
        clock: Clock | None = None,
    ) -> None:
        self._max_time, self._delay = nanoseconds("max_time", max_time), nanoseconds("delay", delay)
        self._scheduler = scheduler
        self._clock = clock

    def schedule(self, task: Any) -> Any:
        """Returns what the wrapped scheduler returns, or raises its last error."""
        stopwatch = Stopwatch(self._clock)
        sleep = time.sleep if self._clock is None else self._clock.sleep
        while True:
            try:
                return self._scheduler.schedule(task)
            except Unavailable:
                if (pause := retry_pause(self._max_time, self._delay, stopwatch.elapsed())) is None:
                    raise
            sleep(pause / 1e9)

    @property
    def num_enqueued(self) -> int:
        return self._scheduler.num_enqueued

    @property
    def capacity(self) -> int:
        return self._scheduler.capacity

    @property
    def max_task_size(self) -> int:
        return self._scheduler.max_task_size
