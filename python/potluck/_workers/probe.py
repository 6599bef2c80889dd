"""Tries a pipeline out before it is shared. `trial.py` does the reading.

It runs in a process of its own, because reading a sample may change the dataset.
"""

import logging
import math
import multiprocessing.connection
import os
import time
from typing import Any

from potluck._support.lazy import lazy
from potluck._support.log import say
from potluck._workers.process import Child
from potluck._workers.recipe import Recipe
from potluck._workers.setup import WorkerConfig
from potluck._workers.trial import Findings, try_out
from potluck.errors import Unavailable

_TRIES = 3
_REPORT_SECONDS = 10
_REMEMBERED = 64

_known: dict[tuple[object, object], Findings] = {}
"""The findings of this process's latest probes, by what each was asked to do and on what."""
os.register_at_fork(after_in_child=_known.clear)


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
        """`other_keys` are read only if the dataset has `__getitems__` or changes when read."""
        self._arguments = context, try_out, recipe, config, keys, other_keys
        self._keys, self._timeout = keys, timeout
        self._child: Child | None = None
        dataset, workers = type(recipe.dataset).__qualname__, config.num_workers
        self._task = dataset, workers, recipe.batched, recipe.is_vouched, (*keys, *other_keys)

    def __enter__(self) -> "Probe":
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def start(self) -> Child:
        self._child = self._child or Child(*self._arguments)
        return self._child

    def may_be_known(self) -> bool:
        return any(task == self._task for task, _ in list(_known))

    def findings_for(self, pipeline: object) -> Findings:
        """`pipeline` identifies the code and the data. Frameworks build a new loader for each
        evaluation, and only the first of those is probed."""
        if findings := _known.get((self._task, pipeline)):
            return findings
        for oldest in list(_known)[:-_REMEMBERED]:
            _known.pop(oldest, None)
        if not self.findings.init_reads_config:
            _known[self._task, pipeline] = self.findings
        return self.findings

    @lazy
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
        return Findings(self._keys, b"the probe kills its worker", init_has_effect=True)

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
