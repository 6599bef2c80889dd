"""Prepares a few seeded samples, to catch differences that the fingerprint cannot see.

It runs in a process of its own, because reading a sample may change the dataset.
"""

import multiprocessing.connection
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from potluck import _worker_info
from potluck._fingerprint import sample_digest
from potluck._workers.child import Badge, reporting, settle_in
from potluck._workers.process import Child
from potluck._workers.recipe import Recipe, describe
from potluck.errors import Unavailable

_TRIES = 3
_SEED = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Findings:
    digest: bytes = b""
    varying: str | None = None
    """A sample that differs between two tries with one seed."""
    has_rows: bool = True
    """False if `__getitems__` returns something other than a list of samples."""


@dataclass(frozen=True)
class Proof:
    """What the probe found here, and must find for a worker on another host."""

    keys: list[Any]
    digest: bytes


def probe(context: Any, recipe: Recipe, badge: Badge, keys: list[Any], timeout: float) -> Findings:
    deadline = time.monotonic() + (timeout or float("inf"))
    for _ in range(_TRIES):
        child = Child(context, _prepare, recipe, badge, keys)
        try:
            doing = "starting a worker"
            while True:
                was_alive = child.is_alive()
                for message in child.said():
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
    return Findings(b"the probe kills its worker")


def _prepare(pipe: Connection, recipe: Recipe, badge: Badge, keys: list[Any]) -> None:
    with reporting(pipe, "starting a worker"):
        seeder = settle_in(recipe, badge)
    _worker_info.is_probing = True

    def attempt(wanted: list[Any]) -> tuple[Any, bytes]:
        pipe.send(", ".join(map(describe, wanted)))
        seeder.seed(_SEED)
        try:
            if recipe.fetches_batches:
                samples = recipe.dataset.__getitems__(wanted)
            else:
                samples = [recipe.dataset[key] for key in wanted]
        except Exception as error:
            samples = [type(error).__name__] * len(wanted)
        return samples, sample_digest(samples)

    digests, varying, has_rows = [], None, True
    for wanted in [keys] if recipe.fetches_batches else [[key] for key in keys]:
        samples, digest = attempt(wanted)
        digests.append(digest)
        has_rows = isinstance(samples, list) and len(samples) == len(wanted)
        # Once is enough: it shows a generator that is not seeded.
        if len(digests) == 1 and attempt(wanted)[1] != digest:
            varying = describe(wanted[0])
    pipe.send(Findings(b"".join(digests), varying, has_rows))
