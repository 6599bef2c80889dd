"""Merges the tasks of many threads into batches, for one runner thread."""

import itertools
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from potluck._native import BatchOptions, SchedulerCore
from potluck.batching._options import Clock, Stopwatch, batch_options
from potluck.errors import InvalidArgument

# An idle runner ends, so a scheduler that was never closed can still be collected.
_IDLE_SECONDS = 1.0
# An injected clock may jump without notice.
_LONGEST_WAIT_SECONDS = 0.05


@dataclass
class _Task:
    rows: Any
    future: "Future[Any]" = field(default_factory=Future)
    results: list[Any] = field(default_factory=list)


class _Piece(NamedTuple):
    task: _Task
    start: int
    stop: int


class BatchScheduler:
    """Calls `process(batch)` on the joined rows of several tasks, one batch at a time.

    A task is a list, array or tensor of rows, and `process` returns one result for each row.
    Tasks with different `key(task)` queue separately and take turns.
    """

    def __init__(
        self,
        process: Callable[[Any], Any],
        max_batch_size: int = 1000,
        *,
        batch_timeout: float = 0.0,
        max_enqueued_batches: int = 10,
        allowed_batch_sizes: Iterable[int] | None = None,
        split: bool = False,
        key: Callable[[Any], Hashable] | None = None,
        clock: Clock | None = None,
    ) -> None:
        self._options = BatchOptions(
            *batch_options(
                max_batch_size, batch_timeout, max_enqueued_batches, allowed_batch_sizes, split
            )
        )
        self._process = process
        self._key = key
        self._stopwatch = Stopwatch(clock)
        self._changed = threading.Condition()
        self._core = SchedulerCore(self._options)
        self._tickets = itertools.count()
        self._tasks: dict[int, _Task] = {}
        self._queues: dict[Hashable, int] = {}
        self._runner: threading.Thread | None = None
        self._closed = False

    def schedule(self, task: Any) -> "Future[Any]":
        """Returns a future of the task's results. Never blocks: a full queue is `Unavailable`."""
        try:
            size, _ = len(task), task[:0]
        except (TypeError, KeyError, IndexError):
            kind = type(task).__name__
            raise InvalidArgument(f"a task must be a sequence of rows, not a {kind}") from None
        key = None if self._key is None else self._key(task)
        with self._changed:
            ticket = next(self._tickets)
            queue = self._queues.setdefault(key, ticket)
            entry = self._tasks[ticket] = _Task(task)
            try:
                self._core.schedule(queue, ticket, min(size, 2**32 - 1), self._stopwatch.elapsed())
            except Exception:
                del self._tasks[ticket]
                raise
            if self._runner is None:
                runner = threading.Thread(target=self._run, name="potluck-batching", daemon=True)
                runner.start()
                self._runner = runner
            self._changed.notify()
        return entry.future

    @property
    def num_enqueued(self) -> int:
        """How many tasks have rows that still wait."""
        with self._changed:
            return self._core.num_enqueued()

    @property
    def capacity(self) -> int:
        """How many rows the fullest queue still has room for."""
        with self._changed:
            return self._core.capacity()

    @property
    def max_task_size(self) -> int:
        """The rows of one batch, or with `split` those of a whole queue."""
        return self._options.max_task_size

    def close(self) -> None:
        """Runs what is queued and waits for it. Later tasks are `Cancelled`."""
        with self._changed:
            self._core.close()
            self._closed = True
            self._changed.notify()
            runner = self._runner
        if runner not in (None, threading.current_thread()):
            runner.join()

    def __enter__(self) -> "BatchScheduler":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self) -> None:
        while (batch := self._next_batch()) is not None:
            if pieces := [piece for piece in batch if _is_wanted(piece)]:
                try:
                    self._answer(pieces)
                except BaseException as error:
                    for piece in pieces:
                        if not piece.task.future.done():
                            piece.task.future.set_exception(error)

    def _next_batch(self) -> list[_Piece] | None:
        with self._changed:
            while (batch := self._core.next_batch(now := self._stopwatch.elapsed())) is None:
                if (due := self._core.due()) is not None:
                    self._changed.wait(min((due - now) / 1e9, _LONGEST_WAIT_SECONDS))
                    continue
                self._queues.clear()
                if not self._changed.wait_for(self._has_news, _IDLE_SECONDS) or not self._tasks:
                    self._runner = None
                    return None
            pieces = [_Piece(self._tasks[piece.ticket], piece.start, piece.stop) for piece in batch]
            for piece in batch:
                if piece.is_last:
                    del self._tasks[piece.ticket]
            return pieces

    def _has_news(self) -> bool:
        return self._closed or bool(self._tasks)

    def _answer(self, pieces: list[_Piece]) -> None:
        parts = [task.rows[start:stop] for task, start, stop in pieces]
        real = sum(map(len, parts))
        size = self._options.padded(real)
        results = self._process(_join(parts + [parts[0][:1]] * (size - real)))
        if len(results) != size:
            raise InvalidArgument(f"process gave {len(results)} results for {size} rows")
        first = 0
        for task, start, stop in pieces:
            task.results.append(results[first : first + stop - start])
            first += stop - start
            if stop == len(task.rows):
                task.future.set_result(_join(task.results))


def _is_wanted(piece: _Piece) -> bool:
    future = piece.task.future
    return future.set_running_or_notify_cancel() if piece.start == 0 else not future.done()


def _join(parts: list[Any]) -> Any:
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    torch = sys.modules.get("torch")
    if torch and all(isinstance(part, torch.Tensor) for part in parts):
        return torch.cat(parts)
    return [row for part in parts for row in part]
