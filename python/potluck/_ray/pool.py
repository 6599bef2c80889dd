"""A trainer's workers as actors."""

import atexit
import os
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from potluck import _native
from potluck._ray import cluster
from potluck._ray.actor import PotluckWorker
from potluck._ray.dispatcher import Dispatcher, shut_down
from potluck._ray.pickled_recipe import pack
from potluck._ray.proxy import ActorProxy
from potluck._workers.probe import Findings
from potluck._workers.recipe import Recipe
from potluck._workers.setup import WorkerConfig

# Reserving no CPU, as a worker process reserves none. Trials that hold every CPU of the cluster
# would otherwise wait for their workers for ever.
_Actor: Any = ray.remote(num_cpus=0)(PotluckWorker)


class Actors:
    def __init__(self, expected: Findings | None) -> None:
        self._expected = expected
        self._pid = os.getpid()
        self._pickled_recipe: Any = None
        self._dispatcher: Dispatcher | None = None
        self._placed: dict[int, tuple[ActorProxy, dict[str, Any]]] = {}
        """Each worker's proxy, and its node."""

    def start(self, session: _native.Session, recipe: Recipe, config: WorkerConfig) -> None:
        if self._dispatcher is None:
            pickled_recipe = pack(recipe)
            cluster.connect()
            self._pickled_recipe, self._dispatcher = ray.put(pickled_recipe), Dispatcher()
            # Registered after Ray's own handler, so that it runs before that one.
            atexit.register(self.end)
        if not self._dispatcher.is_connected():
            session.close()
            raise shut_down()
        node = cluster.roomiest_node([node["NodeID"] for _, node in self._placed.values()])
        placement = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        actor = _Actor.options(scheduling_strategy=placement).remote()
        proxy = ActorProxy(
            session, config.number, actor, (self._pickled_recipe, config, self._expected)
        )
        self._placed[config.number] = proxy, node
        self._dispatcher.add(proxy)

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
        if self._dispatcher and self._dispatcher.is_connected():
            ray.kill(self._placed[number][0].actor)

    def end(self) -> None:
        atexit.unregister(self.end)
        if self._dispatcher and os.getpid() == self._pid:
            self._dispatcher.end()
            self._placed.clear()
            self._pickled_recipe = None
