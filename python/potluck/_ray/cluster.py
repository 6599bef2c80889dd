"""The Ray cluster: joining it, and where on it a worker goes."""

import random
from collections.abc import Sequence
from typing import Any

import ray

from potluck._random.seeding import Seeder
from potluck.errors import Cancelled


class Connection:
    """The time from one `ray.init()` to its `ray.shutdown()`."""

    def __init__(self) -> None:
        """Join the cluster that Ray is configured for, or else start a local one."""
        if not ray.is_initialized():
            # Ray draws its ports from the generator that the training script has seeded.
            with Seeder().preserved():
                ray.init(include_dashboard=False)
        self._ids = _node_and_job()

    def is_open(self) -> bool:
        """Ask before each use of Ray, which would otherwise start a cluster of its own accord."""
        return bool(ray.is_initialized()) and _node_and_job() == self._ids


def _node_and_job() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def shut_down() -> Cancelled:
    return Cancelled("Ray was shut down while this loader had actors; close the loader first")


def roomiest_node(taken: Sequence[str]) -> Any:
    """The node with the fewest of this loader's workers per CPU.

    Ray's own spreading places actors that reserve nothing at random, also on a head node that
    was given no CPUs to keep work away.
    """

    def crowding(node: dict[str, Any]) -> float:
        # The fraction spreads the first workers of many loaders.
        workers = taken.count(node["NodeID"]) + random.SystemRandom().random()
        cpus = node["Resources"].get("CPU", 0)
        return float(workers / cpus) if cpus else float("inf")

    return min((node for node in ray.nodes() if node["Alive"]), key=crowding)
