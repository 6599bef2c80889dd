"""The interface of an executor, and the usual one: child processes."""

from typing import Any, Protocol

from potluck import _native
from potluck._workers.child import work
from potluck._workers.process import Child, end_all
from potluck._workers.recipe import Recipe
from potluck._workers.setup import WorkerConfig


class WorkerPool(Protocol):
    def start(self, session: _native.Session, recipe: Recipe, config: WorkerConfig) -> None:
        """Start a worker and lend it. The session reports its death, whenever that comes."""

    def first_draws(self, number: int, timeout: float) -> bytes | None:
        """A worker's `Tasks.first_draws`, if it has started or does so within the time."""

    def reap(self, number: int) -> tuple[str, bool]:
        """How a dead worker ended, and whether it had started. Raises if another would die too."""

    def stack(self, number: int) -> str:
        """Where a worker is in its code, or nothing if that cannot be seen."""

    def kill(self, number: int) -> None:
        """End a worker at once. The session reports its death."""

    def end(self) -> None:
        """End every worker."""


class Processes:
    def __init__(self, context: Any) -> None:
        self._context = context
        self._children: dict[int, Child] = {}
        self._first_draws: dict[int, bytes] = {}

    def start(self, session: _native.Session, recipe: Recipe, config: WorkerConfig) -> None:
        child = self._children[config.number] = Child(self._context, work, recipe, config)
        session.lend(config.number, child.pid, child.pipe.fileno(), not config.num_workers, 0)

    def first_draws(self, number: int, timeout: float) -> bytes | None:
        if number not in self._first_draws and self._children[number].pipe.poll(timeout):
            for message in self._children[number].messages():
                self._first_draws[number] = message
        return self._first_draws.get(number)

    def reap(self, number: int) -> tuple[str, bool]:
        child, first_draws = self._children.pop(number), self._first_draws.pop(number, None)
        try:
            has_started = bool(child.messages() or first_draws)
        finally:
            exit_reason = f"worker {number} (pid {child.pid}) {child.end()}"
        return exit_reason, has_started

    def stack(self, number: int) -> str:
        return self._children[number].stack()

    def kill(self, number: int) -> None:
        self._children[number].kill()

    def end(self) -> None:
        end_all(self._children.values())
