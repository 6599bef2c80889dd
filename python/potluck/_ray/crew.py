"""A trainer's workers as actors."""

import atexit
import os
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from potluck import _native
from potluck._ray import cluster
from potluck._ray.actor import PotluckWorker
from potluck._ray.deputy import Deputy
from potluck._ray.dispatcher import Dispatcher, shut_down
from potluck._ray.parcel import pack
from potluck._workers.child import Badge
from potluck._workers.probe import Proof
from potluck._workers.recipe import Recipe

# Reserving no CPU, as a worker process reserves none. Trials that hold every CPU of the cluster
# would otherwise wait for their workers for ever.
_Actor: Any = ray.remote(num_cpus=0)(PotluckWorker)


class Actors:
    def __init__(self, proof: Proof | None) -> None:
        self._proof = proof
        self._pid = os.getpid()
        self._parcel: Any = None
        self._dispatcher: Dispatcher | None = None
        self._posts: dict[int, tuple[Deputy, dict[str, Any]]] = {}
        """Each worker's deputy, and its node."""

    def start(self, session: _native.Session, recipe: Recipe, badge: Badge) -> None:
        if self._dispatcher is None:
            parcel = pack(recipe)
            cluster.connect()
            self._parcel, self._dispatcher = ray.put(parcel), Dispatcher()
            # Registered after Ray's own handler, so that it runs before that one.
            atexit.register(self.end)
        if not self._dispatcher.is_connected():
            session.close()
            raise shut_down()
        node = cluster.roomiest_node([node["NodeID"] for _, node in self._posts.values()])
        placement = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        actor = _Actor.options(scheduling_strategy=placement).remote()
        deputy = Deputy(session, badge.number, actor, (self._parcel, badge, self._proof))
        self._posts[badge.number] = deputy, node
        self._dispatcher.add(deputy)

    def bury(self, number: int) -> tuple[str, bool]:
        deputy, node = self._posts.pop(number)
        if deputy.fatal:
            raise deputy.fatal
        who = f"worker {number} (a Ray actor on {node['NodeManagerAddress']})"
        return f"{who} was lost ({deputy.cause_of_death})", deputy.has_started

    def end(self) -> None:
        atexit.unregister(self.end)
        if self._dispatcher and os.getpid() == self._pid:
            self._dispatcher.end()
            self._posts.clear()
            self._parcel = None
