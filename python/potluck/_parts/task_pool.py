"""Which worker has which task, from submission until the result is handed out."""

import concurrent.futures
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from potluck._native import TaskPoolCore
from potluck._support.loaded import is_instance
from potluck.errors import InvalidArgument

Wait = Callable[[list[Any], float], tuple[Iterable[Any], Iterable[Any]]]

_BLOCKING_SECONDS = 10.0
_POLL_SECONDS = 0.02


class _Task(NamedTuple):
    worker: Any
    handle: Any
    decider: Any


class TaskPool:
    """Tracks tasks in flight on workers, and hands out those that have finished.

    `wait(handles, timeout)` returns `(ready, pending)` once any handle is ready or the time is
    up. The default understands `concurrent.futures` futures and Ray object refs.
    """

    def __init__(self, wait: Wait | None = None) -> None:
        self._wait = _wait_for_any if wait is None else wait
        self._core = TaskPoolCore()
        self._tasks: dict[int, _Task] = {}
        self._tickets = itertools.count()

    @property
    def count(self) -> int:
        """How many tasks are pending. Queued results do not count."""
        return self._core.count

    def add(self, worker: Any, handle: Any) -> None:
        """Adds a pending task. Of a list of handles, the first decides completion."""
        if isinstance(handle, list) and not handle:
            raise InvalidArgument(f"the list of handles for worker {worker!r} is empty")
        decider = handle[0] if isinstance(handle, list) else handle
        if self._wait is _wait_for_any and not (_is_future(decider) or _is_ray_ref(decider)):
            raise InvalidArgument(f"{decider!r} is no future or Ray object ref; pass wait=")
        ticket = next(self._tickets)
        self._tasks[ticket] = _Task(worker, handle, decider)
        self._core.add(ticket)

    def completed(self, blocking: bool = False) -> Iterator[tuple[Any, Any]]:
        """Yields `(worker, handle)` for every finished task. What is not taken stays put."""
        finished = self._poll(blocking)
        yield from self._hand_out(self._core.queued)
        for ticket in finished:
            if self._core.take(ticket):
                yield self._tasks.pop(ticket)[:2]

    def completed_prefetch(
        self, blocking: bool = False, max_yield: int = 999
    ) -> Iterator[tuple[Any, Any]]:
        """Queues every finished task, and yields at most `max_yield` from the queue."""
        if max_yield < 0:
            raise InvalidArgument(f"max_yield must not be negative, not {max_yield}")
        self._core.finish(set(self._poll(blocking)))
        yield from self._hand_out(max_yield)

    def reset_workers(self, survivors: Iterable[Any]) -> list[tuple[Any, Any]]:
        """Drops the tasks of every worker not listed, and returns them for resubmission."""
        alive = list(survivors)
        lost = {ticket for ticket, task in self._tasks.copy().items() if task.worker not in alive}
        return [self._tasks.pop(ticket)[:2] for ticket in self._core.drop_tasks(lost)]

    def _hand_out(self, limit: int) -> Iterator[tuple[Any, Any]]:
        for _ in range(limit):
            if (ticket := self._core.next_finished()) is None:
                return
            yield self._tasks.pop(ticket)[:2]

    def _poll(self, blocking: bool) -> list[int]:
        """The tickets of the pending tasks that have finished, oldest first."""
        tasks = ((ticket, self._tasks.get(ticket)) for ticket in self._core.pending())
        handles = {ticket: task.decider for ticket, task in tasks if task is not None}
        if not handles:
            return []
        ready = list(self._wait(list(handles.values()), 0)[0])
        if blocking and not ready and not self._core.queued:
            ready = list(self._wait(list(handles.values()), _BLOCKING_SECONDS)[0])
        # `wait` may return equal copies of the handles. Comparing every pair would be slow, so
        # handles are matched by identity first.
        given, returned = set(map(id, handles.values())), set(map(id, ready))
        copies = [handle for handle in ready if id(handle) not in given]
        return [ticket for ticket, h in handles.items() if id(h) in returned or h in copies]


def _is_future(handle: Any) -> bool:
    return isinstance(handle, concurrent.futures.Future)


def _is_ray_ref(handle: Any) -> bool:
    return is_instance(handle, "ray", "ObjectRef")


def _wait_for_any(handles: list[Any], timeout: float) -> tuple[list[Any], list[Any]]:
    futures = set(filter(_is_future, handles))
    refs = list(set(handles) - futures)
    deadline = time.monotonic() + timeout
    while True:
        done = {future for future in futures if future.done()}
        if refs:
            ray = sys.modules["ray"]
            done.update(ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)[0])
        left = deadline - time.monotonic()
        if done or left <= 0:
            return [h for h in handles if h in done], [h for h in handles if h not in done]
        # The waits are short, because Ray's does not end for a future, and that for futures does
        # not end for one that is cancelled.
        if refs:
            ray.wait(refs, timeout=min(left, _POLL_SECONDS), fetch_local=False)
        else:
            first = concurrent.futures.FIRST_COMPLETED
            concurrent.futures.wait(futures, min(left, _POLL_SECONDS), first)
