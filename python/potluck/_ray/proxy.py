"""A thread of the trainer that carries tasks to one actor. The hub takes it for a worker."""

import contextlib
import os
import secrets
import socket
import threading
from concurrent import futures
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError

from potluck import _native
from potluck._ray.actor import with_columns
from potluck._ray.cluster import Connection, shut_down
from potluck._support.messages import Dismissed, Fetch, Origin
from potluck._workers.failure import Failure

# A call never finishes once Ray is shut down, so a thread that waits checks for that this often.
_CHECK_SECONDS = 1.0


class ActorProxy(threading.Thread):
    def __init__(
        self,
        session: _native.Session,
        number: int,
        connection: Connection,
        actor: Any,
        arguments: tuple[Any, ...],
    ) -> None:
        super().__init__(name="potluck-ray", daemon=True)
        self.actor = actor
        self.has_started = threading.Event()
        self.first_draws: bytes | None = None
        self.exit_reason = ""
        self.fatal: BaseException | None = None
        """An error that a successor would meet too."""
        self._session, self._number = session, number
        self._connection, self._arguments = connection, arguments
        self._dismissed: futures.Future[None] = futures.Future()
        self._trainers_end, self._control = socket.socketpair()
        self._closing = threading.RLock()
        # The link is never put in a local variable, where a traceback would keep its sockets open.
        self._link: Any = None

    def dismiss(self) -> None:
        """Makes the thread kill its actor and end, whether it waits for Ray or for the hub."""
        with contextlib.suppress(futures.InvalidStateError):
            self._dismissed.set_result(None)
        with self._closing, contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)

    def run(self) -> None:
        has_died = True
        try:
            started = self._call(self.actor.start, *self._arguments)
            if isinstance(started, Failure):
                self.fatal = started.exception()
            else:
                self.first_draws = started
                self._lend()
                self._serve()
                has_died = False
        except Exception as error:
            if not self._connection.is_open():
                self.fatal = shut_down()
            elif isinstance(error, RayError) and not isinstance(error, RayTaskError):
                self.exit_reason = str(error).strip().rpartition("\n")[2][:300]
            else:
                self.fatal = Failure.of(error, f"worker {self._number}").exception()
        # Once the link is closed, the hub gives this worker's tasks to others.
        self._link = None
        with self._closing:
            self._control.close()
        self._trainers_end.close()
        if has_died and not self._dismissed.done():
            self._session.report_death(self._number)
        # An actor that counts as dead is killed too, since it may only be out of reach.
        with contextlib.suppress(Exception):
            self.kill_actor()

    def kill_actor(self) -> None:
        if self._connection.is_open():
            ray.kill(self.actor)

    def _call(self, method: Any, *arguments: Any) -> Any:
        """Calls a method of the actor, and waits for the result unless the proxy has to end."""
        # The ref is kept while the thread waits, or Ray could drop the result.
        ref = result = None
        while self._connection.is_open() and not self._dismissed.done():
            if result is None:
                ref = method.remote(*arguments)
                result = ref.future()
            futures.wait([result, self._dismissed], _CHECK_SECONDS, futures.FIRST_COMPLETED)
            if result.done():
                return result.result()
        raise futures.CancelledError

    def _lend(self) -> None:
        self._link = _native.Worker(self._control.fileno())
        # The actor does not compete for the CPUs that the hub knows, so it counts as another host.
        host = 1 + secrets.randbits(31)
        with self._trainers_end as end:
            self._session.lend(self._number, os.getpid(), end.fileno(), False, host)
        self.has_started.set()

    def _serve(self) -> None:
        has_idled = False
        while not isinstance(task := self._link.next(wait=has_idled), Dismissed):
            if task is None:
                has_idled = True
                continue
            if has_idled:
                has_idled = False
                self._check_alive()
            if isinstance(task, Fetch) and task.one_by_one:
                self._try_row_by_row(task)
            self._call(self.actor.do, with_columns(task, np.asarray)).pass_on(self._link)

    def _check_alive(self) -> None:
        """Nobody sees an idle actor die, and the next task must not get the blame for it.

        Otherwise a task that went from one actor of a lost node to the next would count as deadly.
        """
        try:
            self._call(self.actor.ping)
        except Exception:
            self._progress()[:] = 0
            raise

    def _try_row_by_row(self, task: Fetch) -> None:
        """Try a task that keeps killing workers sample by sample, so that the hub sees which."""
        for row, (key, seed) in enumerate(zip(task.origin.keys, task.origin.seeds, strict=True)):
            if row not in task.deadly:
                self._progress()[0] = row + 1
                self._call(self.actor.do, Fetch(Origin([key], [seed]), None, [], True))
        self._progress()[0] = 0

    def _progress(self) -> Any:
        """Two words that the hub reads when a worker dies: 1 plus the current row, and the task."""
        return np.asarray(self._link.progress()).view(np.uint32)
