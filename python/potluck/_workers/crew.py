"""A trainer's workers as its feed sees them, and the usual kind: child processes."""

from typing import Any, Protocol

from potluck import _native
from potluck._workers.child import Badge, work
from potluck._workers.process import Child, end_all
from potluck._workers.recipe import Recipe


class Crew(Protocol):
    def start(self, session: _native.Session, recipe: Recipe, badge: Badge) -> None:
        """Start a worker and lend it. The session reports its death, whenever that comes."""

    def bury(self, number: int) -> tuple[str, bool]:
        """How a dead worker ended, and whether it had started. Raises if another would die too."""

    def end(self) -> None:
        """End every worker."""


class Processes:
    def __init__(self, context: Any) -> None:
        self._context = context
        self._children: dict[int, Child] = {}

    def start(self, session: _native.Session, recipe: Recipe, badge: Badge) -> None:
        child = self._children[badge.number] = Child(self._context, work, recipe, badge)
        session.lend(badge.number, child.pid, child.pipe.fileno(), False, 0)

    def bury(self, number: int) -> tuple[str, bool]:
        child = self._children.pop(number)
        try:
            has_started = bool(child.said())
        finally:
            obituary = f"worker {number} (pid {child.pid}) {child.end()}"
        return obituary, has_started

    def end(self) -> None:
        end_all(self._children.values())
