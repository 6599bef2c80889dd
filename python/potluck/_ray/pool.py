"""A trainer's workers as actors."""

import atexit
import os
import threading
import time
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from potluck import _native
from potluck._ray import cluster
from potluck._ray.actor import PotluckWorker
from potluck._ray.pickled_recipe import pack
from potluck._ray.proxy import ActorProxy
from potluck._workers.recipe import Recipe
from potluck._workers.setup import WorkerConfig
from potluck._workers.trial import Findings

_END_SECONDS = 5.0
# An actor reserves no CPU, like a worker process. Trials that hold every CPU of the cluster
# would otherwise wait for their workers for ever.
_Actor: Any = ray.remote(num_cpus=0)(PotluckWorker)


class Actors:
    def __init__(self, expected: Findings | None) -> None:
        self._expected = expected
        self._pid = os.getpid()
        self._pickled_recipe: Any = None
        self._connection: cluster.Connection | None = None
        self._placed: dict[int, tuple[ActorProxy, dict[str, Any]]] = {}
        """Each worker's proxy, and its node."""

    def start(self, session: _native.Session, recipe: Recipe, config: WorkerConfig) -> None:
        if self._connection is None:
            pickled_recipe = pack(recipe)
            self._connection = cluster.Connection()
            self._pickled_recipe = ray.put(pickled_recipe)
            # Registered after Ray's own handler, so that it runs before that one.
            atexit.register(self.end)
        if not self._connection.is_open():
            session.close()
            raise cluster.shut_down()
        node = cluster.roomiest_node([node["NodeID"] for _, node in self._placed.values()])
        placement = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        actor = _Actor.options(scheduling_strategy=placement).remote()
        arguments = self._pickled_recipe, config, self._expected
        proxy = ActorProxy(session, config.number, self._connection, actor, arguments)
        self._placed[config.number] = proxy, node
        proxy.start()

    def first_draws(self, number: int, timeout: float) -> bytes | None:
        proxy = self._placed[number][0]
        return proxy.first_draws if proxy.has_started.wait(timeout) else None

    def reap(self, number: int) -> tuple[str, bool]:
        proxy, node = self._placed.pop(number)
        if proxy.fatal:
            raise proxy.fatal
        who = f"worker {number} (a Ray actor on {node['NodeManagerAddress']})"
        return f"{who} was lost ({proxy.exit_reason})", proxy.has_started.is_set()

    def stack(self, number: int) -> str:
        return ""

    def kill(self, number: int) -> None:
        self._placed[number][0].kill_actor()

    def end(self) -> None:
        atexit.unregister(self.end)
        if os.getpid() != self._pid:
            return
        proxies = [proxy for proxy, _ in self._placed.values()]
        self._placed, self._pickled_recipe = {}, None
        for proxy in proxies:
            proxy.dismiss()
        deadline = time.monotonic() + _END_SECONDS
        # The garbage collector may end a loader on any thread, and a thread cannot join itself.
        for proxy in set(proxies) - {threading.current_thread()}:
            proxy.join(max(0, deadline - time.monotonic()))
