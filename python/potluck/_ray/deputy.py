"""An actor's stand-in in the trainer, which the hub takes for a worker."""

import os
import secrets
import socket
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, TypeAlias

import numpy as np
from ray.exceptions import RayError, RayTaskError

from potluck import _native
from potluck._ray.actor import portable
from potluck._workers.failure import Failure

Steps: TypeAlias = Generator[Any, Future[Any], None]
"""Yields an object ref and is sent its finished future, or yields None to wait for the hub."""


class Deputy:
    def __init__(
        self, session: _native.Session, number: int, actor: Any, arguments: tuple[Any, ...]
    ) -> None:
        self.actor = actor
        self.has_started = False
        self.cause_of_death = ""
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
            if failure := (yield self.actor.start.remote(*arguments)).result():
                return self.give_up(failure.exception())
            self._lend()
            yield from self._serve()
        except Exception as error:
            if isinstance(error, RayError) and not isinstance(error, RayTaskError):
                self.cause_of_death = str(error).strip().rpartition("\n")[2][:300]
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
        self.has_started = True

    def _serve(self) -> Steps:
        has_idled = False
        while (task := self._link.next(wait=False)) != ("dismissed",):
            if task is None:
                has_idled = True
                yield None
                continue
            if has_idled:
                has_idled = False
                yield from self._check_pulse()
            if task[0] == "fetch":
                yield from self._rehearse(*task[1:])
            (yield self.actor.do.remote(portable(task))).result().replay(self._link)

    def _check_pulse(self) -> Steps:
        """Nobody sees an idle actor die, and the next task must not get the blame for it.

        Or one that was passed along the actors of a lost node would be given up as deadly.
        """
        pulse = yield self.actor.ping.remote()
        if pulse.exception():
            self._progress()[:] = 0
        pulse.result()

    def _rehearse(
        self, keys: list[Any], seeds: list[int], _: object, deadly: list[int], is_suspect: bool
    ) -> Steps:
        """Try a task that keeps killing workers sample by sample, so that the hub sees which."""
        if not is_suspect:
            return
        for row, (key, seed) in enumerate(zip(keys, seeds, strict=True)):
            if row not in deadly:
                self._progress()[0] = row + 1
                (yield self.actor.do.remote(("fetch", [key], [seed], None, [], True))).result()
        self._progress()[0] = 0

    def _progress(self) -> Any:
        """1 plus the row in hand, and the task, where the hub reads them."""
        return np.asarray(self._link.progress()).view(np.uint32)
