"""What the probe does in its own process: it prepares a few seeded samples, and judges them."""

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from potluck import _files
from potluck._fingerprint import ConfigReads, ConfigWatch, Tables, fingerprint, first_difference
from potluck._objects.search import held_generators, search
from potluck._objects.trace import Trace
from potluck._samples.codec import ANY_OBJECT
from potluck._samples.compare import differences, sample_digest
from potluck._samples.pickling import device_in
from potluck._support import worker_info
from potluck._workers.batch_dependence import Batching, try_batching
from potluck._workers.child import become_worker, reporting
from potluck._workers.recipe import Recipe, describe, describe_some
from potluck._workers.setup import WorkerConfig, initialise, set_up

_SEED = 0x9E3779B97F4A7C15
_NO_WATCH = ConfigWatch([])
# The search for a history reads at least so many rows, and after so long no further ones.
_HISTORY_ROWS, _HISTORY_SECONDS = 4, 1.0
_BATCH_ROWS = 8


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
    batching: Batching = dataclasses.field(default_factory=Batching)
    kept_suffixes: frozenset[bytes] = frozenset()
    seconds: float = 0
    """How long a sample takes."""
    config_reads: ConfigReads = frozenset()
    """What the samples have read of a config, although the fingerprint leaves it out."""
    init_has_effect: bool = False
    """Whether `worker_init_fn` does anything that could change a sample."""
    init_reads_config: bool = False
    """Whether it reads a setting that the fingerprint leaves out. It might then have an effect on
    another dataset with the same fingerprint."""


def try_out(
    pipe: Connection, recipe: Recipe, config: WorkerConfig, keys: list[Any], other_keys: list[Any]
) -> None:
    with reporting(pipe, "starting a worker"):
        become_worker(config)
        # The samples must not depend on how many workers the loader has.
        alone = dataclasses.replace(
            config, number=0, num_workers=min(config.num_workers, 1), seed=0
        )
        seeder = set_up(dataclasses.replace(recipe, worker_init_fn=None), alone)
        changes = _Changes(recipe)
        in_init = ConfigWatch(changes.last.configs)
        if init_has_effect := _has_effect(recipe, alone, [0], changes, in_init):
            seeder.hold(held_generators(recipe.dataset, recipe.collate_fn))
    worker_info.is_probing = True
    tracker, configs = _files.FileTracker(Trace()), ConfigWatch(changes.last.configs)

    def fetch(wanted: list[Any]) -> Any:
        if recipe.fetches_batches:
            return recipe.dataset.__getitems__(wanted)
        return [recipe.dataset[key] for key in wanted]

    def attempt(wanted: list[Any], seed: int | None = _SEED, watch: ConfigWatch = _NO_WATCH) -> Any:
        pipe.send(", ".join(map(describe, wanted)))
        if seed is not None:
            seeder.seed(seed)
        try:
            return watch.run(lambda: fetch(wanted))
        except Exception as error:
            return [type(error).__name__] * len(wanted)

    if not keys:
        reads = bool(in_init.reads)
        return pipe.send(Findings(keys, init_has_effect=init_has_effect, init_reads_config=reads))
    # One sample is enough to show whether the dataset draws, and whether all is seeded.
    wanted = keys[:1] * (1 + recipe.fetches_batches)
    with tracker.noting(_files.Reads()) as first_reads:
        # Only this try is watched, so a sample that the watch changes is seen to vary.
        samples = attempt(wanted, watch=configs)
    with configs:  # A sample may hold a config, which is then read as the sample is pickled.
        objection = _transport_objection(samples, wanted)
    if objection:
        return pipe.send(Findings(keys, objection=objection))
    first, began = ANY_OBJECT.copied(samples[0]), time.monotonic()
    with seeder.watching() as has_drawn, tracker.noting(_files.Reads()) as second_reads:
        second = attempt(wanted, None)[0]
    seconds = (time.monotonic() - began) / len(wanted)
    is_same = not differences(first, second)
    varying = [] if is_same else [it.path for it in differences(first, attempt(wanted)[0], "")]
    digest = sample_digest([attempt([key]) for key in keys]) if len(keys) > 1 else b""
    batching = Batching()
    if recipe.fetches_batches:
        some = other_keys[:: max(1, len(other_keys) // _BATCH_ROWS)][:_BATCH_ROWS]
        pipe.send(describe_some(some))
        batching = try_batching(fetch, seeder.seed, some)
    if (change := changes.since_last()) and (recipe.is_vouched or not varying):
        made = {_SEED: (wanted, first)}
        objection = _history_objection(attempt, made, other_keys, varying, change)
        changes.since_last()
    pipe.send("collate_fn")
    read_once = {it.path for it in first_reads.stamps()} - {it.path for it in second_reads.stamps()}
    objection = objection or _collation_objection(recipe, first, changes)
    with reporting(pipe, "starting a worker"):
        others = range(1, config.num_workers)
        init_has_effect = init_has_effect or _has_effect(recipe, config, others, changes, in_init)
    findings = Findings(
        keys,
        digest,
        varying=describe(keys[0]) + varying[0] if varying else None,
        objection=objection,
        ignores_seed=is_same and not has_drawn,
        changes_itself=change,
        batching=batching,
        kept_suffixes=frozenset(map(_files.suffix_of, read_once)),
        seconds=seconds,
        config_reads=frozenset(configs.reads),
        init_has_effect=init_has_effect,
        init_reads_config=bool(in_init.reads),
    )
    pipe.send(findings)


class _Changes:
    """Follows a dataset's fingerprint."""

    def __init__(self, recipe: Recipe) -> None:
        self._dataset, self._reads, self._tables = recipe.dataset, recipe.config_reads, Tables()
        self.trace = Trace()
        self.last = fingerprint(
            self._dataset, tables=self._tables, config_reads=self._reads, trace=self.trace
        )

    def since_last(self) -> str | None:
        before = self.last
        self.last = fingerprint(self._dataset, tables=self._tables, config_reads=self._reads)
        if before.digest == self.last.digest:
            return None
        return first_difference(before.outline, self.last.outline) or "its contents"


def _has_effect(
    recipe: Recipe,
    config: WorkerConfig,
    numbers: Sequence[int],
    changes: _Changes,
    watch: ConfigWatch,
) -> bool:
    """Calls `worker_init_fn` as these workers would, and tells whether that changed anything.

    Seeding is no change, since Potluck seeds every generator again for each sample.
    """
    if recipe.worker_init_fn is None or not numbers:
        return False
    before = _process_state()
    for number in numbers:
        watch.run(partial(initialise, recipe, dataclasses.replace(config, number=number)))
    has_changed = _process_state() != before
    is_hidden = changes.trace.has_hidden_memory or _files.reaches_unknown_library(
        search(recipe.worker_init_fn)
    )
    return bool(changes.since_last()) or has_changed or is_hidden


def _process_state() -> object:
    """What libraries may depend on, and a fingerprint leaves out unless the user's code does."""
    return dict(os.environ), os.getcwd(), np.geterr(), len(sys.modules)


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
