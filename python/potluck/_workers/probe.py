"""Prepares a seeded sample or a few, to see whether a pipeline can be shared at all.

It runs in a process of its own, because reading a sample may change the dataset.
"""

import contextlib
import dataclasses
import logging
import math
import multiprocessing.connection
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from potluck import _files
from potluck._fingerprint import Tables, fingerprint, first_difference, sample_digest
from potluck._samples.codec import ANY_OBJECT
from potluck._samples.compare import differences
from potluck._samples.pickling import device_in
from potluck._support import worker_info
from potluck._support.log import say
from potluck._workers.child import become_worker, reporting
from potluck._workers.process import Child
from potluck._workers.recipe import Recipe, describe
from potluck._workers.setup import WorkerConfig, set_up
from potluck.errors import Unavailable

_TRIES = 3
_SEED = 0x9E3779B97F4A7C15
_REPORT_SECONDS = 10
# The search for a history reads at least so many rows, and after so long no further ones.
_HISTORY_ROWS, _HISTORY_SECONDS = 4, 1.0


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
    changes_itself: str | None = None
    """What reading a sample changes in the dataset."""
    kept_suffixes: frozenset[bytes] = frozenset()
    seconds: float = 0
    """How long a sample takes."""


class _TimedOut(Exception):
    """It is no `TimeoutError`, because the user's code may raise one of those."""


class Probe:
    """Its process starts with `start`, or when the findings are asked for."""

    def __init__(
        self,
        context: Any,
        recipe: Recipe,
        config: WorkerConfig,
        keys: list[Any],
        other_keys: list[Any],
        timeout: float,
    ) -> None:
        """`other_keys` are read only if the dataset turns out to change as it is read."""
        workers = min(config.num_workers, 1)
        config = dataclasses.replace(config, number=0, num_workers=workers, seed=0)
        self._arguments = context, _prepare, recipe, config, keys, other_keys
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


def _prepare(
    pipe: Connection, recipe: Recipe, config: WorkerConfig, keys: list[Any], other_keys: list[Any]
) -> None:
    with reporting(pipe, "starting a worker"):
        become_worker(config)
        seeder = set_up(recipe, config)
    worker_info.is_probing = True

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
    changes = _Changes(recipe.dataset)
    # One sample is enough to show whether the dataset draws, and whether all is seeded.
    wanted = keys[:1] * (1 + recipe.fetches_batches)
    with _files.Noting(_files.Reads()) as first_reads:
        samples = attempt(wanted)
    if objection := _transport_objection(samples, wanted):
        return pipe.send(Findings(keys, objection=objection))
    first, began = ANY_OBJECT.copied(samples[0]), time.monotonic()
    with seeder.watching() as has_drawn, _files.Noting(_files.Reads()) as second_reads:
        second = attempt(wanted, None)[0]
    seconds = (time.monotonic() - began) / len(wanted)
    is_same = not differences(first, second)
    varying = [] if is_same else [it.path for it in differences(first, attempt(wanted)[0], "")]
    digest = sample_digest([attempt([key]) for key in keys]) if len(keys) > 1 else b""
    if (change := changes.since_last()) and (recipe.is_vouched or not varying):
        made = {_SEED: (wanted, first)}
        objection = _history_objection(attempt, made, other_keys, varying, change)
        changes.since_last()
    pipe.send("collate_fn")
    read_once = {it.path for it in first_reads.stamps()} - {it.path for it in second_reads.stamps()}
    findings = Findings(
        keys,
        digest,
        varying=describe(keys[0]) + varying[0] if varying else None,
        objection=objection or _collation_objection(recipe, first, changes),
        ignores_seed=is_same and not has_drawn,
        changes_itself=change,
        kept_suffixes=frozenset(map(_files.suffix_of, read_once)),
        seconds=seconds,
    )
    pipe.send(findings)


class _Changes:
    """Follows a dataset's fingerprint."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._tables = dataset, Tables()
        self._last = fingerprint(dataset, tables=self._tables, audited=True)

    def since_last(self) -> str | None:
        before = self._last
        self._last = fingerprint(self._dataset, tables=self._tables, audited=True)
        if before.digest == self._last.digest:
            return None
        return first_difference(before.outline, self._last.outline) or "its contents"


def _transport_objection(samples: Any, keys: list[Any]) -> str | None:
    if not isinstance(samples, list) or len(samples) != len(keys):
        return "dataset.__getitems__ does not return a list of samples"
    try:
        ANY_OBJECT.copied(samples[0])
    except Exception as error:
        return f"{describe(keys[0])} cannot be sent to another process: {error!s:.300}"
    if device := device_in(samples[0]):
        # Pickling would put it on that very device in every job and rank.
        return f"{describe(keys[0])} holds a tensor on the device {device}"
    return None


def _history_objection(
    attempt: Callable[[list[Any], int], Any],
    made: dict[int, tuple[list[Any], Any]],
    keys: list[Any],
    varying: list[str],
    change: str,
) -> str | None:
    """Makes some rows, and then again in the opposite order. `made` has rows by their seed.

    A dataset that only fills a cache gives the same rows. One that mixes a sample with those that
    its worker read before would hand one job's samples to another, even its held-out ones.
    """
    deadline = time.monotonic() + _HISTORY_SECONDS
    for seed, key in enumerate(keys):
        if seed >= _HISTORY_ROWS and time.monotonic() > deadline:
            break
        with contextlib.suppress(Exception):
            made[seed] = [key], ANY_OBJECT.copied(attempt([key], seed)[0])
    for seed, (wanted, sample) in reversed(made.items()):
        for found in differences(sample, attempt(wanted, seed)[0], ""):
            if found.path not in varying:
                return (
                    f"{describe(wanted[0])}{found.path} depends on the samples that its worker has "
                    f"read before ({change})"
                )
    return None


def _collation_objection(recipe: Recipe, sample: Any, changes: _Changes) -> str | None:
    """A worker collates for its own trainer and fetches for all, so the two must stay apart."""
    if recipe.collate_fn is None:
        return None
    with contextlib.suppress(Exception):
        recipe.collate([ANY_OBJECT.copied(sample), ANY_OBJECT.copied(sample)])
    change = changes.since_last()
    return change and f"its collate_fn changes the dataset ({change})"
