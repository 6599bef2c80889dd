"""Does the tasks that a hub gives out."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from potluck._messages import Check, Collate, Draw, Fetch, Origin, Reserved, Task
from potluck._samples.decode import samples_of
from potluck._samples.encode import Encoded
from potluck._samples.output import OUTPUTS
from potluck._samples.pickling import load_key
from potluck._seeding import Seeder
from potluck._stateful import Marked, Place, Tracker
from potluck._workers.check import Checker
from potluck._workers.failure import Failure
from potluck._workers.fetch import Errors, Fetcher
from potluck._workers.recipe import Recipe, describe
from potluck.errors import InvalidArgument


class Link(Protocol):
    """Where a task's answer goes. `Any` stands for memory that NumPy can view."""

    def progress(self) -> Any: ...

    def reserve(
        self, rows: int, schema: bytes, columns: list[int | list[int]]
    ) -> Reserved | None: ...

    def finish(self, failed: dict[int, bytes], error: bytes | None) -> None: ...


class Tasks:
    def __init__(self, recipe: Recipe, seeder: Seeder, link: Link, number: int) -> None:
        self.link = link
        self._recipe = recipe
        self._seeder = seeder
        self._fetcher = Fetcher(recipe, seeder)
        self._checker = Checker(recipe, self._fetcher)
        self._stream: tuple[int, Tracker, Iterator[Any]] | None = None
        self._start = recipe.places[number] if recipe.places else Place()
        self._doing = ""

    def do(self, task: Task) -> None:
        """Do a task and answer it. An exception of the user's code is part of the answer."""
        failed, plain_only = {}, self._recipe.plain_only
        try:
            if isinstance(task, Fetch):
                keys = self._take_up(task.origin)
                for row, error in self._fetch(task).items():
                    failed[row] = Failure.of(error, describe(keys[row])).pack(plain_only)
            elif isinstance(task, Check):
                self._doing = "making another job's samples again"
                self._take_up(task.origin)
                verdict = self._checker.check(task.origin, samples_of(task.pieces, plain_only))
                failed = {0: verdict.pack()} if verdict else {}
            elif isinstance(task, Collate):
                self._doing = "reading samples for collate_fn"
                self._collate(samples_of(task.pieces, plain_only), task.seed)
            else:
                self._draw(task)
        except Exception as error:
            self.link.finish({}, Failure.of(error, self._doing).pack(plain_only))
        else:
            self.link.finish(failed, None)

    def _take_up(self, origin: Origin) -> list[Any]:
        """Turn the origin's keys into the dataset's own, and let the hub see which is in hand."""
        word, recipe = self.link.progress(), self._recipe
        self._fetcher.progress = [0] if word is None else np.asarray(word).data.cast("I")  # type: ignore[assignment]
        origin.keys[:] = recipe.base_keys([load_key(key, recipe.plain_only) for key in origin.keys])
        return origin.keys

    def _fetch(self, task: Fetch) -> Errors:
        self._doing, plain_only = "fetching a batch", self._recipe.plain_only
        samples, errors = self._fetcher.fetch(task.origin, task.deadly, task.one_by_one)
        if task.collate_seed is not None:
            if not errors:
                self._collate(samples, task.collate_seed)
            return errors

        rows = [row for row in range(len(task.origin.keys)) if row not in errors]
        if isinstance(samples, dict) or len(samples) != len(rows):
            raise InvalidArgument(
                f"__getitems__ must return one sample for each of its {len(rows)} indices, "
                "unless the loader has a collate_fn and shares nothing"
            )
        try:
            encoded = Encoded(list(samples), plain_only)
        except Exception:
            if self._recipe.fetches_batches and not (errors or task.one_by_one):
                # The hub takes every block with a failure to have been fetched one by one.
                return self._fetch(task._replace(one_by_one=True))
            encoded = Encoded(_portable(rows, samples, errors, plain_only), plain_only)
        self._write(encoded)
        return errors

    def _collate(self, samples: Any, seed: int | None) -> None:
        self._doing = "collate_fn"
        if seed is not None:
            self._seeder.seed(seed)
        batch = self._recipe.collate(samples)
        self._doing = "sending the result of collate_fn"
        # A collated batch stays on its host.
        self._write(Encoded([batch], plain_only=False))

    def _draw(self, task: Draw) -> None:
        """Take the next samples of an iterable dataset."""
        self._doing, rows, stream = "iterating over the dataset", task.rows, task.stream
        if self._stream is None or self._stream[0] != stream:
            tracker, self._start = Tracker.at(self._recipe.dataset, self._start), Place()
            self._stream = stream, tracker, iter(tracker)
        _, tracker, rest = self._stream
        try:
            samples = list(itertools.islice(rest, rows))
        except Exception:
            # A generator that has raised is finished, but an endless stream must go on.
            self._stream = self._stream if stream else None
            raise
        if len(samples) < rows:
            if not stream:
                raise InvalidArgument("order='latest' needs an endless dataset, and this one ended")
            if self._recipe.drop_last or not samples:
                return
        mark = tracker.mark() if stream else None
        if stream and tracker.is_stateful:
            self._doing = "collating a batch"
            batch = self._recipe.batch_of(samples, OUTPUTS[self._recipe.output])
            self._write(Encoded([Marked(batch, mark)], plain_only=False))
        elif task.collate:
            self._collate(samples, None)
        else:
            self._write(Encoded(samples, self._recipe.plain_only))

    def _write(self, encoded: Encoded) -> None:
        if not encoded.rows:
            return
        if reserved := self.link.reserve(encoded.rows, encoded.schema, encoded.widths):
            encoded.write(np.asarray(reserved.memory), reserved.starts)


def _portable(
    rows: list[int], samples: Sequence[Any], errors: Errors, plain_only: bool
) -> list[Any]:
    """Keep the samples that can leave the process, and note the exception of each other."""
    kept = []
    for row, sample in zip(rows, samples, strict=True):
        try:
            Encoded([sample], plain_only)
        except Exception as error:
            errors[row] = error
        else:
            kept.append(sample)
    return kept
