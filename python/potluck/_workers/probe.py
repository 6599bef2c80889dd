"""Prepares a seeded sample or a few, to see whether a pipeline can be shared at all.

It runs in a process of its own, because reading a sample may change the dataset.
"""

import contextlib
import dataclasses
import logging
import math
import multiprocessing.connection
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from potluck import _worker_info
from potluck._fingerprint import Tables, fingerprint, first_difference, sample_digest
from potluck._log import say
from potluck._samples.compare import differences
from potluck._samples.pickling import copied
from potluck._workers.child import WorkerConfig, become_worker, reporting
from potluck._workers.process import Child
from potluck._workers.recipe import Recipe, describe
from potluck.errors import Unavailable

_TRIES = 3
_SEED = 0x9E3779B97F4A7C15
_REPORT_SECONDS = 10


@dataclass(frozen=True)
class Findings:
    keys: list[Any]
    digest: bytes = b""
    """Of the samples, if there are several keys."""
    varying: str | None = None
    """A field that differs between two tries with one seed."""
    objection: str | None = None
    """Why the pipeline cannot be shared, even if it is vouched for."""
    ignores_seed: bool = False


class _TimedOut(Exception):
    """It is no `TimeoutError`, because the user's code may raise one of those."""


class Probe:
    """Its process starts with `start`, or when the findings are asked for."""

    def __init__(
        self, context: Any, recipe: Recipe, config: WorkerConfig, keys: list[Any], timeout: float
    ) -> None:
        workers = min(config.num_workers, 1)
        config = dataclasses.replace(config, number=0, num_workers=workers, seed=0)
        self._arguments = context, _prepare, recipe, config, keys
        self._keys, self._timeout = keys, timeout
        self._child: Child | None = None

    def __enter__(self) -> "Probe":
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def start(self) -> Child:
        self._child = self._child or Child(*self._arguments)
        return self._child

    def findings(self) -> Findings:
        has_timed_out = False
        for _ in range(_TRIES):
            try:
                if findings := _await(self.start(), self._timeout):
                    return findings
            except _TimedOut as error:
                if has_timed_out:
                    raise Unavailable(str(error)) from None
                has_timed_out = True
                say(f"a worker {error}\nStarting another", logging.WARNING)
            self._end()
        # The pass will find out which sample is to blame.
        return Findings(self._keys, b"the probe kills its worker")

    def _end(self) -> None:
        if self._child:
            self._child.end()
        self._child = None


def _await(child: Child, timeout: float) -> Findings | None:
    doing, since, is_reported = "starting a worker", time.monotonic(), False
    while True:
        was_alive = child.is_alive()
        for message in child.messages():
            if isinstance(message, Findings):
                return message
            doing, since = message, time.monotonic()
        if not was_alive:
            return None
        waited = time.monotonic() - since
        if waited > (timeout or math.inf):
            raise _TimedOut(
                f"timed out after {timeout} seconds, waiting for {doing}\n{child.stack()}"
            )
        if waited > _REPORT_SECONDS and not is_reported:
            is_reported = True
            say(
                f"a worker has been at {doing} for {waited:.0f} s\n{child.stack()}", logging.WARNING
            )
        multiprocessing.connection.wait([child.pipe], 0.05)


def _prepare(pipe: Connection, recipe: Recipe, config: WorkerConfig, keys: list[Any]) -> None:
    with reporting(pipe, "starting a worker"):
        seeder = become_worker(recipe, config)
    _worker_info.is_probing = True

    def attempt(wanted: list[Any], seed: int | None = _SEED) -> Any:
        pipe.send(", ".join(map(describe, wanted)))
        if seed is not None:
            seeder.seed(seed)
        try:
            if recipe.fetches_batches:
                return recipe.dataset.__getitems__(wanted)
            return [recipe.dataset[key] for key in wanted]
        except Exception as error:
            return [type(error).__name__] * len(wanted)

    if not keys:
        return pipe.send(Findings(keys))
    # One sample is enough to show whether the dataset draws, and whether all is seeded.
    wanted = keys[:1] * (1 + recipe.fetches_batches)
    samples = attempt(wanted)
    if not isinstance(samples, list) or len(samples) != len(wanted):
        objection = "dataset.__getitems__ does not return a list of samples"
        return pipe.send(Findings(keys, objection=objection))
    try:
        first = copied(samples[0])
    except Exception as error:
        objection = f"{describe(keys[0])} cannot be sent to another process: {error!s:.300}"
        return pipe.send(Findings(keys, objection=objection))
    with seeder.watching() as has_drawn:
        is_same = not differences(first, attempt(wanted, None)[0])
    found = [] if is_same else differences(first, attempt(wanted)[0], describe(keys[0]))
    digest = sample_digest([attempt([key]) for key in keys]) if len(keys) > 1 else b""
    pipe.send("collate_fn")
    varying, ignores_seed = found[0].path if found else None, is_same and not has_drawn
    pipe.send(Findings(keys, digest, varying, _collation_objection(recipe, first), ignores_seed))


def _collation_objection(recipe: Recipe, sample: Any) -> str | None:
    """A worker collates for its own trainer and fetches for all, so the two must stay apart."""
    if recipe.collate_fn is None:
        return None
    tables = Tables()
    before = fingerprint(recipe.dataset, tables=tables, audited=True)
    with contextlib.suppress(Exception):
        recipe.collate([copied(sample), copied(sample)])
    after = fingerprint(recipe.dataset, tables=tables, audited=True)
    if before.digest == after.digest:
        return None
    return f"its collate_fn changes the dataset ({first_difference(before.outline, after.outline)})"
