"""The one thread of a trainer that carries tasks to its actors, and their answers back."""

import collections
import contextlib
import os
import select
import threading
import weakref
from typing import Any

import ray

from potluck._ray import cluster
from potluck._ray.deputy import Deputy
from potluck._task_pool import TaskPool
from potluck.errors import Cancelled

# Calls in flight never finish once Ray is shut down, so with any this is checked now and then.
_CHECK_MILLISECONDS = 1000
_END_SECONDS = 5.0


class _Bell:
    """Closed only when nobody can ring it any more: Ray's callbacks may come late."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0)
        weakref.finalize(self, os.close, self.fd).atexit = False

    def ring(self, *_: object) -> None:
        os.eventfd_write(self.fd, 1)


class Dispatcher:
    def __init__(self) -> None:
        self._connection = cluster.connection()
        self._bell = _Bell()
        self._newcomers: collections.deque[Deputy] = collections.deque()
        self._living: set[Deputy] = set()
        self._idle: set[Deputy] = set()
        self._calls = TaskPool()
        self._is_ending = False
        self._thread = threading.Thread(target=self._run, name="potluck-ray", daemon=True)
        self._thread.start()

    def is_connected(self) -> bool:
        """Ask before each use of Ray, which would otherwise start a cluster of its own accord."""
        return cluster.connection() == self._connection

    def add(self, deputy: Deputy) -> None:
        self._newcomers.append(deputy)
        self._bell.ring()

    def end(self) -> None:
        self._is_ending = True
        self._bell.ring()
        # The garbage collector may end a loader on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join(_END_SECONDS)

    def _run(self) -> None:
        while not self._is_ending:
            try:
                self._serve(self._sleep())
            except Exception as error:
                for deputy in list(self._living):
                    deputy.give_up(error)
                    self._dismiss(deputy)
        for deputy in (*self._living, *self._newcomers):
            self._dismiss(deputy)

    def _serve(self, woken: set[Deputy]) -> None:
        while self._newcomers:
            woken.add(self._newcomers.popleft())
        self._living |= woken
        if not self.is_connected():
            raise shut_down()
        for deputy, (arrival, _) in self._calls.completed():
            self._advance(deputy, arrival)
        for deputy in woken:
            self._advance(deputy, None)

    def _sleep(self) -> set[Deputy]:
        """Wait for the hub or the bell. Returns the idle deputies that have mail."""
        owners = {fd: deputy for deputy in self._idle for fd in deputy.sockets()}
        poller = select.poll()
        for fd in (self._bell.fd, *owners):
            poller.register(fd, select.POLLIN)
        ready = dict(poller.poll(_CHECK_MILLISECONDS if self._calls.count else None))
        if ready.pop(self._bell.fd, None):
            os.eventfd_read(self._bell.fd)
        return {owners[fd] for fd in ready}

    def _advance(self, deputy: Deputy, arrival: Any) -> None:
        self._idle.discard(deputy)
        try:
            ref = deputy.steps.send(arrival)
        except StopIteration:
            return self._dismiss(deputy)
        if ref is None:
            return self._idle.add(deputy)
        # A ref is ready while its value is on another node, and fetching that from a lost one
        # would hold up every actor. The future is done when the value is here.
        arrival = ref.future()
        self._calls.add(deputy, [arrival, ref])
        arrival.add_done_callback(self._bell.ring)

    def _dismiss(self, deputy: Deputy) -> None:
        self._living.discard(deputy)
        self._idle.discard(deputy)
        self._calls.reset_workers(self._living)
        deputy.hang_up()
        if self.is_connected():
            # Also one that counts as dead, which may only be out of reach.
            with contextlib.suppress(Exception):
                ray.kill(deputy.actor)


def shut_down() -> Cancelled:
    return Cancelled("Ray was shut down while this loader had actors; close the loader first")
