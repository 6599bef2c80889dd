"""The one thread of a trainer that carries tasks to its actors, and their answers back."""

import collections
import contextlib
import os
import select
import threading
import weakref
from typing import Any

import ray

from potluck._parts.task_pool import TaskPool
from potluck._ray import cluster
from potluck._ray.proxy import ActorProxy
from potluck.errors import Cancelled

# Calls in flight never finish once Ray is shut down, so with any this is checked now and then.
_CHECK_MILLISECONDS = 1000
_END_SECONDS = 5.0


class _Wakeup:
    """Closed only when nobody can notify it any more: Ray's callbacks may come late."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0)
        weakref.finalize(self, os.close, self.fd).atexit = False

    def notify(self, *_: object) -> None:
        os.eventfd_write(self.fd, 1)


class Dispatcher:
    def __init__(self) -> None:
        self._connection = cluster.connection()
        self._wakeup = _Wakeup()
        self._added: collections.deque[ActorProxy] = collections.deque()
        self._living: set[ActorProxy] = set()
        self._idle: set[ActorProxy] = set()
        self._calls = TaskPool()
        self._is_ending = False
        self._thread = threading.Thread(target=self._run, name="potluck-ray", daemon=True)
        self._thread.start()

    def is_connected(self) -> bool:
        """Ask before each use of Ray, which would otherwise start a cluster of its own accord."""
        return cluster.connection() == self._connection

    def add(self, proxy: ActorProxy) -> None:
        self._added.append(proxy)
        self._wakeup.notify()

    def end(self) -> None:
        self._is_ending = True
        self._wakeup.notify()
        # The garbage collector may end a loader on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join(_END_SECONDS)

    def _run(self) -> None:
        while not self._is_ending:
            try:
                self._serve(self._sleep())
            except Exception as error:
                for proxy in list(self._living):
                    proxy.give_up(error)
                    self._dismiss(proxy)
        for proxy in (*self._living, *self._added):
            self._dismiss(proxy)

    def _serve(self, woken: set[ActorProxy]) -> None:
        while self._added:
            woken.add(self._added.popleft())
        self._living |= woken
        if not self.is_connected():
            raise shut_down()
        for proxy, (arrival, _) in self._calls.completed():
            self._advance(proxy, arrival)
        for proxy in woken:
            self._advance(proxy, None)

    def _sleep(self) -> set[ActorProxy]:
        """Wait for the hub or the wakeup. Returns the idle proxies that have mail."""
        owners = {fd: proxy for proxy in self._idle for fd in proxy.sockets()}
        poller = select.poll()
        for fd in (self._wakeup.fd, *owners):
            poller.register(fd, select.POLLIN)
        ready = dict(poller.poll(_CHECK_MILLISECONDS if self._calls.count else None))
        if ready.pop(self._wakeup.fd, None):
            os.eventfd_read(self._wakeup.fd)
        return {owners[fd] for fd in ready}

    def _advance(self, proxy: ActorProxy, arrival: Any) -> None:
        self._idle.discard(proxy)
        try:
            ref = proxy.steps.send(arrival)
        except StopIteration:
            return self._dismiss(proxy)
        if ref is None:
            return self._idle.add(proxy)
        # A ref is ready while its value is on another node, and fetching that from a lost one
        # would hold up every actor. The future is done when the value is here.
        arrival = ref.future()
        self._calls.add(proxy, [arrival, ref])
        arrival.add_done_callback(self._wakeup.notify)

    def _dismiss(self, proxy: ActorProxy) -> None:
        self._living.discard(proxy)
        self._idle.discard(proxy)
        self._calls.reset_workers(self._living)
        proxy.hang_up()
        if self.is_connected():
            # Also one that counts as dead, which may only be out of reach.
            with contextlib.suppress(Exception):
                ray.kill(proxy.actor)


def shut_down() -> Cancelled:
    return Cancelled("Ray was shut down while this loader had actors; close the loader first")
