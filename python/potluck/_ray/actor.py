"""What runs in an actor: a worker whose answers are recorded, to be replayed in the trainer."""

import dataclasses
import importlib
import itertools
import multiprocessing
import os
import socket
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from potluck._ray.parcel import unpack
from potluck._workers.child import Badge, take_post
from potluck._workers.failure import Failure
from potluck._workers.probe import Proof, probe
from potluck._workers.recipe import Recipe, describe
from potluck._workers.tasks import Link, Tasks
from potluck.errors import InvalidArgument

_ALIGNMENT = 64


@dataclass
class Answer:
    layout: tuple[int, bytes, list[int | list[int]]] | None = None
    columns: list[Any] = field(default_factory=list)
    failed: list[tuple[int, bytes]] = field(default_factory=list)
    error: bytes | None = None

    def replay(self, link: Link) -> None:
        if self.layout and not self.error and (reserved := link.reserve(*self.layout)):
            block = np.asarray(reserved[0])
            for column, start in zip(self.columns, reserved[1], strict=True):
                block[start : start + len(column)] = column
        link.finish(self.failed, self.error)


class _Recorder:
    """A link that has no hub behind it."""

    def __init__(self) -> None:
        self.answer = Answer()

    def progress(self) -> None:
        return None

    def reserve(
        self, rows: int, schema: bytes, columns: list[int | list[int]]
    ) -> tuple[Any, list[int]]:
        sizes = [width * rows if isinstance(width, int) else sum(width) for width in columns]
        *starts, end = itertools.accumulate((n + -n % _ALIGNMENT for n in sizes), initial=0)
        block = np.empty(end, np.uint8)
        self.answer.layout = rows, schema, columns
        self.answer.columns = [block[at : at + n] for at, n in zip(starts, sizes, strict=True)]
        return block, starts

    def finish(self, failed: list[tuple[int, bytes]], error: bytes | None) -> None:
        self.answer.failed, self.answer.error = failed, error


class _Column(np.ndarray[Any, Any]):
    """Stands in for the trainer's memory."""

    lender = None


def portable(task: tuple[Any, ...]) -> tuple[Any, ...]:
    """A task as it can be sent to an actor."""
    return _with_columns(task, np.asarray)


def _with_columns(task: tuple[Any, ...], change: Any) -> tuple[Any, ...]:
    if task[0] != "collate":
        return task
    kind, pieces, seed = task
    changed = [
        (schema, rows, [(change(memory), lengths) for memory, lengths in columns])
        for schema, rows, columns in pieces
    ]
    return kind, changed, seed


class PotluckWorker:
    """Ray shows this name before each line that the dataset prints."""

    def start(self, parcel: bytes, badge: Badge, proof: Proof | None) -> Failure | None:
        try:
            recipe = unpack(parcel)
            if proof:
                _prove(recipe, badge, proof)
            self._recorder = _Recorder()
            self._tasks = Tasks(recipe, take_post(recipe, badge), self._recorder, badge.drop_last)
        except Exception as error:
            return Failure.of(error, f"starting worker {badge.number} on {socket.gethostname()}")
        return None

    def ping(self) -> None:
        pass

    def do(self, task: tuple[Any, ...]) -> Answer:
        # A copy, since Ray's arrays are read-only and a collate_fn may change its samples.
        self._tasks.do(_with_columns(task, lambda column: column.copy().view(_Column)))
        answer, self._recorder.answer = self._recorder.answer, Answer()
        return answer


def _prove(recipe: Recipe, badge: Badge, proof: Proof) -> None:
    if badge.uses_torch:
        # Before the fork, so that it is imported once.
        importlib.import_module("torch")
    prober = dataclasses.replace(badge, number=0, num_workers=1, seed=0, trainer_pid=os.getpid())
    found = probe(multiprocessing.get_context("fork"), recipe, prober, proof.keys, timeout=0)
    if found.digest != proof.digest:
        raise InvalidArgument(
            f"the Ray node {socket.gethostname()} prepares other samples than the trainer's host "
            f"(tried: {', '.join(map(describe, proof.keys))}), so it may not serve a shared feed. "
            "Give every node the same files, under the same absolute paths, and the same "
            "libraries; or, if the difference is harmless, vouch for that with fingerprint="
        )
