"""Merges the tasks of many threads into batches, for one runner thread."""

import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from potluck._native import SchedulerCore
from potluck.batching._options import Clock, Stopwatch, batch_options
from potluck.errors import InvalidArgument

# An idle runner ends, so a scheduler that was never closed can still be collected.
_IDLE_SECONDS = 1.0
# A clock that a test passes in may jump forward without waking the runner, so it looks this often.
_LONGEST_WAIT_SECONDS = 0.05


@dataclass
class _Task:
    rows: Any
    future: "Future[Any]" = field(default_factory=Future)
    results: list[Any] = field(default_factory=list)


# The slices of tasks that make a batch; and for each task its slice of the results, and whether
# those are its last. The core decides both, as it does for a shared model.
_Batch = tuple[list[tuple[_Task, slice]], list[tuple[_Task, slice, bool]]]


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
        self._core = SchedulerCore(
            batch_options(
                max_batch_size, batch_timeout, max_enqueued_batches, allowed_batch_sizes, split
            )
        )
        self._process = process
        self._key = key
        self._stopwatch = Stopwatch(clock)
        self._changed = threading.Condition()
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
        entry = _Task(task)
        with self._changed:
            queue = self._queues.setdefault(key, len(self._queues))
            self._core.schedule(queue, entry, min(size, 2**32 - 1), self._stopwatch.elapsed())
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
        with self._changed:
            return self._core.max_task_size()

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
            try:
                self._answer(batch)
            except BaseException as error:
                for task, _ in batch[0]:
                    if not task.future.done():
                        task.future.set_exception(error)

    def _next_batch(self) -> _Batch | None:
        core, elapsed = self._core, self._stopwatch.elapsed
        with self._changed:
            while (batch := core.next_batch(now := elapsed(), _is_wanted)) is None:
                if (due := core.due()) is not None:
                    self._changed.wait(min((due - now) / 1e9, _LONGEST_WAIT_SECONDS))
                    continue
                self._queues.clear()
                self._changed.wait_for(lambda: self._closed or core.num_enqueued(), _IDLE_SECONDS)
                if not core.num_enqueued():
                    self._runner = None
                    return None
            return batch

    def _answer(self, batch: _Batch) -> None:
        inputs, outputs = batch
        if not inputs:
            return
        size = sum(rows.stop - rows.start for _, rows in inputs)
        results = self._process(_join([task.rows[rows] for task, rows in inputs]))
        if len(results) != size:
            raise InvalidArgument(f"process gave {len(results)} results for {size} rows")
        for task, rows, is_last in outputs:
            task.results.append(results[rows])
            if is_last:
                task.future.set_result(_join(task.results))


def _is_wanted(task: _Task, is_first_piece: bool) -> bool:
    """A task may have been cancelled, or an earlier piece of it may have failed."""
    return task.future.set_running_or_notify_cancel() if is_first_piece else not task.future.done()


def _join(parts: list[Any]) -> Any:
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    torch = sys.modules.get("torch")
    if torch and all(isinstance(part, torch.Tensor) for part in parts):
        return torch.cat(parts)
    return [row for part in parts for row in part]
