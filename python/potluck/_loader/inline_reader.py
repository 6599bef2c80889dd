"""Prepares each batch when it is asked for, as torch does with `num_workers=0`."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from potluck import _native
from potluck._loader import base
from potluck._loader.passes import Delivery, Pass, StreamPass, Ticket
from potluck._loader.skipping import Skipper
from potluck._samples.output import Output
from potluck._samples.pickling import dump_key, is_plain_tensor
from potluck._seeding import Seeder
from potluck._workers.failure import Failure
from potluck._workers.recipe import Fetcher, Recipe, describe


class InlineReader:
    feed = None

    def __init__(self, loader: Any, current: Pass, recipe: Recipe, output: Output) -> None:
        self._loader, self._pass, self._recipe, self._output = loader, current, recipe, output
        # Without a seed, the dataset draws from the trainer's generators, as in torch.
        is_stream = isinstance(self._pass, StreamPass)
        held = () if is_stream else (recipe.dataset, recipe.collate_fn)
        self._seeder = None if loader.seed is None else Seeder(*held)
        self._skipper = Skipper(self._pass) if loader.on_error == "skip" else None
        self._stream: Iterator[list[Any]] | None = None

    def next(self) -> Delivery | None:
        while ticket := self._pass.ticket():
            try:
                with self._seeder.preserved() if self._seeder else contextlib.nullcontext():
                    if delivery := self._prepare(ticket):
                        return delivery
            except Exception:
                self._pass.settle(ticket, b"", delivered=False)
                raise
        return None

    def _prepare(self, ticket: Ticket) -> Delivery | None:
        if isinstance(self._pass, StreamPass):
            if (samples := self._draw(ticket)) is None:
                self._pass.end(ticket)
                return None
            rows, skipped = len(samples), 0
        elif columns := _select_rows(self._recipe, ticket):
            batch = [self._output.adopt(column, None) for column in columns]
            return Delivery(batch, ticket, b"", 0, len(ticket.keys), 0)
        else:
            rows, (samples, skipped) = len(ticket.keys), self._fetch(ticket)
        if self._seeder and self._recipe.collate_fn:
            self._seeder.seed(self._pass.seed_for("collate", ticket.number))
        return Delivery(self._collate(samples), ticket, b"", 0, rows, skipped)

    def _collate(self, samples: Any) -> Any:
        if self._recipe.collate_fn is not None:
            return self._recipe.collate(samples)
        if self._recipe.batched:
            return self._output.collate(samples)
        return self._output.convert(samples[0])

    def _draw(self, ticket: Ticket) -> list[Any] | None:
        if self._seeder:
            self._seeder.seed(self._pass.seed_for("stream", ticket.number))
        if self._stream is None:
            size, drop_last = self._loader.batch_size or 1, self._loader.drop_last
            self._stream = base.in_batches(self._recipe.dataset, size, drop_last)
        return next(self._stream, None)

    def _fetch(self, ticket: Ticket) -> tuple[Any, int]:
        fetcher, keys, seeds = Fetcher(self._recipe, self._seeder), ticket.listed(), []
        if self._seeder:
            together = not self._recipe.seeds_each_sample
            seeds = _native.sample_seeds(
                keys, dump_key, self._pass.seed or 0, ticket.position, together
            )
        samples, errors = fetcher.fetch(keys, seeds, [0])
        if not errors:
            return samples, 0

        good: dict[int, Any] = {}
        positions, skipped = list(range(len(keys))), 0
        for attempt in itertools.count():
            good |= zip(
                (p for row, p in enumerate(positions) if row not in errors), samples, strict=True
            )
            if not errors:
                break
            failures = {positions[r]: Failure.of(e, describe(keys[r])) for r, e in errors.items()}
            if not self._skipper:
                row, error = next(iter(errors.items()))
                raise failures[row].exception().with_traceback(error.__traceback__) from None
            substitutes = self._skipper.substitutes(ticket, attempt, failures)
            positions, keys, seeds = map(list, zip(*substitutes, strict=True))
            skipped += len(keys)
            samples, errors = fetcher.fetch(keys, seeds, [0])
        return [good[position] for position in sorted(good)], skipped


def _select_rows(recipe: Recipe, ticket: Ticket) -> list[Any] | None:
    """The batch of a stock `TensorDataset`, without taking its tensors apart and stacking them."""
    torch, dataset = sys.modules.get("torch"), recipe.dataset
    if not torch or type(dataset) is not torch.utils.data.TensorDataset:
        return None
    keys = ticket.listed()
    is_plain = (
        recipe.batched
        and recipe.collate_fn is None
        and all(type(t) is torch.Tensor and is_plain_tensor(t) for t in dataset.tensors)
        and all(tensor.is_contiguous() for tensor in dataset.tensors)
        and set(map(type, keys)) == {int}
    )
    if is_plain:
        # The ordinary way counts a negative index from the end, and names one that is wrong.
        with contextlib.suppress(IndexError, OverflowError, RuntimeError):
            rows = torch.from_numpy(np.array(keys, np.int64))
            return [tensor.index_select(0, rows) for tensor in dataset.tensors]
    return None
