"""Prepares a few seeded samples, to catch differences that the fingerprint cannot see.

It runs in a process of its own, because reading a sample may change the dataset.
"""

import dataclasses
import multiprocessing.connection
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from potluck import _worker_info
from potluck._fingerprint import sample_digest
from potluck._workers.child import WorkerConfig, become_worker, reporting
from potluck._workers.process import Child
from potluck._workers.recipe import Recipe, describe
from potluck.errors import Unavailable

_TRIES = 3
_SEED = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Findings:
    keys: list[Any]
    digest: bytes = b""
    varying: str | None = None
    """A sample that differs between two tries with one seed."""
    has_rows: bool = True
    """False if `__getitems__` returns something other than a list of samples."""
    ignores_seed: bool = False


def probe(
    context: Any, recipe: Recipe, config: WorkerConfig, keys: list[Any], timeout: float
) -> Findings:
    deadline = time.monotonic() + (timeout or float("inf"))
    config = dataclasses.replace(config, number=0, num_workers=min(config.num_workers, 1), seed=0)
    for _ in range(_TRIES):
        child = Child(context, _prepare, recipe, config, keys)
        try:
            doing = "starting a worker"
            while True:
                was_alive = child.is_alive()
                for message in child.messages():
                    if isinstance(message, Findings):
                        return message
                    doing = message
                if not was_alive:
                    break
                if time.monotonic() > deadline:
                    raise Unavailable(f"timed out after {timeout} seconds, waiting for {doing}")
                multiprocessing.connection.wait([child.pipe], 0.05)
        finally:
            child.end()
    # The pass will find out which sample is to blame.
    return Findings(keys, b"the probe kills its worker")


def _prepare(pipe: Connection, recipe: Recipe, config: WorkerConfig, keys: list[Any]) -> None:
    with reporting(pipe, "starting a worker"):
        seeder = become_worker(recipe, config)
    _worker_info.is_probing = True

    def attempt(wanted: list[Any], seed: int | None = _SEED) -> tuple[Any, bytes]:
        pipe.send(", ".join(map(describe, wanted)))
        if seed is not None:
            seeder.seed(seed)
        try:
            if recipe.fetches_batches:
                samples = recipe.dataset.__getitems__(wanted)
            else:
                samples = [recipe.dataset[key] for key in wanted]
        except Exception as error:
            samples = [type(error).__name__] * len(wanted)
        return samples, sample_digest(samples)

    digests, varying, has_rows, ignores_seed = [], None, True, False
    for wanted in [keys] if recipe.fetches_batches else [[key] for key in keys]:
        samples, digest = attempt(wanted)
        digests.append(digest)
        has_rows = isinstance(samples, list) and len(samples) == len(wanted)
        # One sample is enough to show whether the dataset draws, and whether all is seeded.
        if len(digests) == 1:
            with seeder.watching() as has_drawn:
                ignores_seed = attempt(wanted, None)[1] == digest
            if not ignores_seed and attempt(wanted)[1] != digest:
                varying = describe(wanted[0])
            ignores_seed &= not has_drawn
    pipe.send(Findings(keys, b"".join(digests), varying, has_rows, ignores_seed))
