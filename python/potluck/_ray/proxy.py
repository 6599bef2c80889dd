"""Represents an actor in the trainer. The hub takes it for a worker."""

import os
import secrets
import socket
import threading
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, TypeAlias

import numpy as np
from ray.exceptions import RayError, RayTaskError

from potluck import _native
from potluck._ray.actor import with_columns
from potluck._support.messages import Dismissed, Fetch, Origin
from potluck._workers.failure import Failure

Steps: TypeAlias = Generator[Any, Future[Any], None]
"""Yields an object ref and is sent its finished future, or yields None to wait for the hub."""


class ActorProxy:
    def __init__(
        self, session: _native.Session, number: int, actor: Any, arguments: tuple[Any, ...]
    ) -> None:
        self.actor = actor
        self.has_started = threading.Event()
        self.first_draws: bytes | None = None
        self.exit_reason = ""
        self.fatal: BaseException | None = None
        """An error that a successor would meet too."""
        self.steps = self._live(arguments)
        self._session, self._number = session, number
        # Never in a local variable, where a traceback would keep its sockets open.
        self._link: Any = None

    def sockets(self) -> list[int]:
        return self._link.sockets()  # type: ignore[no-any-return]

    def hang_up(self) -> None:
        """The hub then gives this worker's tasks to others."""
        self._link = None

    def give_up(self, fatal: BaseException | None) -> None:
        self.fatal = fatal
        self.hang_up()
        self._session.report_death(self._number)

    def _live(self, arguments: tuple[Any, ...]) -> Steps:
        try:
            started = (yield self.actor.start.remote(*arguments)).result()
            if isinstance(started, Failure):
                return self.give_up(started.exception())
            self.first_draws = started
            self._lend()
            yield from self._serve()
        except Exception as error:
            if isinstance(error, RayError) and not isinstance(error, RayTaskError):
                self.exit_reason = str(error).strip().rpartition("\n")[2][:300]
                self.give_up(None)
            else:
                self.give_up(Failure.of(error, f"worker {self._number}").exception())

    def _lend(self) -> None:
        near, far = socket.socketpair()
        with near, far:
            self._link = _native.Worker(far.fileno())
            # A host of its own: it does not compete for the CPUs that the hub knows of.
            host = 1 + secrets.randbits(31)
            self._session.lend(self._number, os.getpid(), near.fileno(), False, host)
        self.has_started.set()

    def _serve(self) -> Steps:
        has_idled = False
        while not isinstance(task := self._link.next(wait=False), Dismissed):
            if task is None:
                has_idled = True
                yield None
                continue
            if has_idled:
                has_idled = False
                yield from self._check_alive()
            if isinstance(task, Fetch) and task.one_by_one:
                yield from self._try_row_by_row(task)
            answer = yield self.actor.do.remote(with_columns(task, np.asarray))
            answer.result().pass_on(self._link)

    def _check_alive(self) -> Steps:
        """Nobody sees an idle actor die, and the next task must not get the blame for it.

        Otherwise a task that went from one actor of a lost node to the next would count as deadly.
        """
        pulse = yield self.actor.ping.remote()
        if pulse.exception():
            self._progress()[:] = 0
        pulse.result()

    def _try_row_by_row(self, task: Fetch) -> Steps:
        """Try a task that keeps killing workers sample by sample, so that the hub sees which."""
        for row, (key, seed) in enumerate(zip(task.origin.keys, task.origin.seeds, strict=True)):
            if row not in task.deadly:
                self._progress()[0] = row + 1
                (yield self.actor.do.remote(Fetch(Origin([key], [seed]), None, [], True))).result()
        self._progress()[0] = 0

    def _progress(self) -> Any:
        """1 plus the row in hand, and the task, where the hub reads them."""
        return np.asarray(self._link.progress()).view(np.uint32)
