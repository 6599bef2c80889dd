"""What runs in an actor: a worker whose answers are kept, for the trainer to pass on."""

import dataclasses
import importlib
import multiprocessing
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from potluck._ray.pickled_recipe import unpack
from potluck._samples.encode import column_sizes
from potluck._support.messages import Cause, Check, Collate, Notes, Reserved, Task, TaskError
from potluck._workers.failure import Failure
from potluck._workers.link import Link, private_block
from potluck._workers.probe import Probe
from potluck._workers.recipe import Recipe, describe
from potluck._workers.setup import WorkerConfig
from potluck._workers.tasks import Tasks
from potluck._workers.trial import Findings
from potluck.errors import InvalidArgument


@dataclass
class Answer:
    layout: tuple[int, bytes, list[int | list[int]]] | None = None
    columns: list[Any] = field(default_factory=list)
    failure: Cause | None = None
    notes: Notes = field(default_factory=Notes)

    def pass_on(self, link: Link) -> None:
        if (
            self.layout
            and not isinstance(self.failure, TaskError)
            and (reserved := link.reserve(*self.layout))
        ):
            block = np.asarray(reserved.memory)
            for column, start in zip(self.columns, reserved.starts, strict=True):
                block[start : start + len(column)] = column
        link.finish(self.failure, self.notes)


class _Collector:
    """Takes the place of a worker's link to the hub, and keeps the answer for the trainer."""

    def __init__(self) -> None:
        self.answer = Answer()

    def progress(self) -> None:
        return None

    def gather(self) -> None:
        """An actor's tasks come with their inputs."""

    def reserve(self, rows: int, schema: bytes, columns: list[int | list[int]]) -> Reserved:
        sizes, (block, starts) = column_sizes(rows, columns), private_block(rows, columns)
        self.answer.layout = rows, schema, columns
        self.answer.columns = [block[at : at + n] for at, n in zip(starts, sizes, strict=True)]
        return Reserved(block, starts)

    def finish(self, failure: Cause | None, notes: Notes) -> None:
        self.answer.failure, self.answer.notes = failure, notes


class _Column(np.ndarray[Any, Any]):
    """An array with the `lender` attribute that decoding expects of the trainer's own memory."""

    lender = None


def with_columns(task: Task, change: Callable[[Any], Any]) -> Task:
    if not isinstance(task, Collate | Check):
        return task
    pieces = [piece._replace(columns=list(map(change, piece.columns))) for piece in task.pieces]
    return task._replace(pieces=pieces)


class PotluckWorker:
    """Ray shows this name before each line that the dataset prints."""

    def start(
        self, pickled_recipe: bytes, config: WorkerConfig, expected: Findings | None
    ) -> Failure | bytes:
        """Returns `Tasks.first_draws`, unless the worker cannot start."""
        try:
            recipe = unpack(pickled_recipe)
            if expected and expected.keys:
                _repeat_probe(recipe, config, expected)
            self._collector = _Collector()
            self._tasks = Tasks(recipe, config, self._collector)
        except Exception as error:
            return Failure.of(error, f"starting worker {config.number} on {socket.gethostname()}")
        return self._tasks.first_draws

    def ping(self) -> None:
        pass

    def do(self, task: Task) -> Answer:
        # Ray's arrays are read-only and a collate_fn may change its samples, so it gets copies.
        self._tasks.do(with_columns(task, lambda column: column.copy().view(_Column)))
        answer, self._collector.answer = self._collector.answer, Answer()
        return answer


def _repeat_probe(recipe: Recipe, config: WorkerConfig, expected: Findings) -> None:
    """Repeats the trainer's probe on this node, and raises if the samples differ."""
    if config.uses_torch:
        # torch is imported before the fork, so that the probe need not import it too.
        importlib.import_module("torch")
    prober = dataclasses.replace(config, trainer_pid=os.getpid())
    recipe = dataclasses.replace(recipe, collate_fn=None)
    with Probe(multiprocessing.get_context("fork"), recipe, prober, expected.keys, [], 0) as probe:
        found = probe.findings
    if found.digest != expected.digest:
        raise InvalidArgument(
            f"the Ray node {socket.gethostname()} prepares other samples than the trainer's host "
            f"(tried: {', '.join(map(describe, expected.keys))}), so it may not serve a shared "
            "feed. Give every node the same files, under the same absolute paths, and the same "
            "libraries; or, if the difference is harmless, vouch for that with fingerprint="
        )
