"""Does the tasks that a hub gives out."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from potluck._samples.decode import samples_of
from potluck._samples.encode import Encoded
from potluck._samples.pickling import load_key
from potluck._seeding import Seeder
from potluck._workers.failure import Failure
from potluck._workers.recipe import Fetcher, Recipe, describe
from potluck.errors import InvalidArgument

_Errors = dict[int, Exception]


class Link(Protocol):
    """Where a task's answer goes. `Any` stands for memory that NumPy can view."""

    def progress(self) -> Any: ...

    def reserve(
        self, rows: int, schema: bytes, columns: list[int | list[int]]
    ) -> tuple[Any, list[int]] | None: ...

    def finish(self, failed: list[tuple[int, bytes]], error: bytes | None) -> None: ...


class Tasks:
    def __init__(self, recipe: Recipe, seeder: Seeder, link: Link, drop_last: bool) -> None:
        self.link = link
        self._recipe = recipe
        self._seeder = seeder
        self._fetcher = Fetcher(recipe, seeder)
        self._drop_last = drop_last
        self._stream: tuple[int, Iterator[Any]] | None = None
        self._doing = ""

    def do(self, task: tuple[Any, ...]) -> None:
        """Do a task and answer it. An exception of the user's code is part of the answer."""
        failed: list[tuple[int, bytes]] = []
        plain_only = self._recipe.plain_only
        try:
            match task:
                case "fetch", keys, seeds, collate_seed, deadly, one_by_one:
                    keys = [load_key(key, plain_only) for key in keys]
                    errors = self._fetch(keys, seeds, collate_seed, deadly, one_by_one)
                    failed = [
                        (row, Failure.of(errors[row], describe(keys[row])).pack(plain_only))
                        for row in sorted(errors)
                    ]
                case "collate", pieces, seed:
                    self._doing = "reading samples for collate_fn"
                    self._collate(samples_of(pieces, plain_only), seed)
                case "stream", rows, collate, stream:
                    self._draw(rows, collate, stream)
        except Exception as error:
            self.link.finish([], Failure.of(error, self._doing).pack(plain_only))
        else:
            self.link.finish(failed, None)

    def _fetch(
        self,
        keys: list[Any],
        seeds: list[int],
        collate_seed: int | None,
        deadly: list[int],
        one_by_one: bool,
    ) -> _Errors:
        self._doing = "fetching a batch"
        word = self.link.progress()
        progress: Any = [0] if word is None else np.asarray(word).data.cast("I")
        samples, errors = self._fetcher.fetch(keys, seeds, progress, deadly, one_by_one)
        if collate_seed is not None:
            if not errors:
                self._collate(samples, collate_seed)
            return errors

        rows = [row for row in range(len(keys)) if row not in errors]
        if isinstance(samples, dict) or len(samples) != len(rows):
            raise InvalidArgument(
                f"__getitems__ must return one sample for each of its {len(rows)} indices, "
                "unless the loader has a collate_fn and shares nothing"
            )
        plain_only = self._recipe.plain_only
        try:
            encoded = Encoded(list(samples), plain_only)
        except Exception:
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

    def _draw(self, rows: int, collate: bool, stream: int) -> None:
        """Take the next samples of an iterable dataset. Stream 0 is the endless one."""
        self._doing = "iterating over the dataset"
        if self._stream is None or self._stream[0] != stream:
            self._stream = stream, iter(self._recipe.dataset)
        try:
            samples = list(itertools.islice(self._stream[1], rows))
        except Exception:
            # A generator that has raised is finished, but an endless stream must go on.
            self._stream = self._stream if stream else None
            raise
        if len(samples) < rows:
            if not stream:
                raise InvalidArgument("order='latest' needs an endless dataset, and this one ended")
            self._stream = stream, iter(())
            if self._drop_last or not samples:
                return
        if collate:
            self._collate(samples, None)
        else:
            self._write(Encoded(samples, self._recipe.plain_only))

    def _write(self, encoded: Encoded) -> None:
        if not encoded.rows:
            return
        if reserved := self.link.reserve(encoded.rows, encoded.schema, encoded.widths):
            memory, starts = reserved
            encoded.write(np.asarray(memory), starts)


def _portable(
    rows: list[int], samples: Sequence[Any], errors: _Errors, plain_only: bool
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
