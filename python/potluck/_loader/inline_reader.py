"""Prepares each batch when it is asked for, as torch does with `num_workers=0`."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from potluck import _native
from potluck._loader import base
from potluck._loader.orders.base import Delivery, Pass, Ticket
from potluck._loader.skipping import Skipper
from potluck._messages import Origin
from potluck._samples.output import OUTPUTS, Output
from potluck._samples.pickling import dump_key, is_plain_tensor
from potluck._seeding import Seeder
from potluck._stateful import Place, Tracker
from potluck._workers.failure import Failure
from potluck._workers.fetch import Fetcher
from potluck._workers.recipe import Recipe, describe


class InlineReader:
    def __init__(self, current: Pass) -> None:
        plan = current.plan
        self._pass, self._recipe = current, plan.recipe(is_shared=False)
        self._output = OUTPUTS[plan.output]
        # Without a seed, the dataset draws from the trainer's generators, as in torch.
        held = () if plan.is_stream else (plan.dataset, plan.collate_fn)
        self._seeder = Seeder(*held) if plan.seed is not None or plan.record else None
        self._fetcher = Fetcher(self._recipe, self._seeder)
        self._skipper = Skipper(current) if plan.skips_errors else None
        self._stream: Iterator[list[Any]] | None = None
        self._tracker = Tracker(plan.dataset, (plan.places or [Place()])[0].mark)

    def next(self, timeout: float) -> Delivery | None:
        prepare = self._draw if self._pass.plan.is_stream else self._fetch
        while ticket := self._pass.ticket(None):
            try:
                with self._seeder.preserved() if self._seeder else contextlib.nullcontext():
                    if delivery := prepare(ticket):
                        return delivery
            except Exception:
                self._pass.settle(ticket, b"", delivered=False)
                raise
        return None

    def _collate(self, ticket: Ticket, samples: Any) -> Any:
        if self._seeder and self._recipe.collate_fn is not None:
            self._seeder.seed(self._pass.seed_for("collate", ticket.number))
        return self._recipe.batch_of(samples, self._output)

    def _draw(self, ticket: Ticket) -> Delivery | None:
        if self._seeder:
            self._seeder.seed(self._pass.seed_for("stream", ticket.number))
        if self._stream is None:
            keys = self._pass.plan.keys
            self._stream = base.in_batches(self._tracker, keys.batch_size, keys.drop_last)
        samples = next(self._stream, [])
        ticket.mark, ticket.is_stateful = self._tracker.mark(), self._tracker.is_stateful
        batch = self._collate(ticket, samples) if samples else None
        if self._pass.accepts(ticket, is_empty=not samples):
            return Delivery(batch, ticket, b"", [], 0, len(samples), 0)
        return None

    def _fetch(self, ticket: Ticket) -> Delivery:
        keys, seeds, together = ticket.listed(), [], self._recipe.seeds_together
        if self._seeder:
            seeds = _native.sample_seeds(keys, dump_key, self._pass.seed, ticket.position, together)
        origin, skipped = Origin(keys, seeds), 0
        if columns := _select_rows(self._recipe, self._output, keys):
            batch = [self._output.adopt(column, None) for column in columns]
        else:
            samples, errors = self._fetcher.fetch(origin)
            if errors:
                origin = Origin(list(keys), seeds or [0] * len(keys))
                samples, skipped = self._substitute(ticket, origin, samples, errors), len(errors)
            elif together and self._seeder:
                origin = Origin(keys, seeds, list(range(len(keys))))
            batch = self._collate(ticket, samples)
        return Delivery(batch, ticket, b"", [origin], 0, len(keys), skipped)

    def _substitute(
        self, ticket: Ticket, origin: Origin, samples: list[Any], errors: dict[int, Exception]
    ) -> list[Any]:
        """Fill the places of the samples that failed, in `origin` too, or raise the first error."""
        good: dict[int, Any] = {}
        positions = list(range(len(origin.keys)))
        for attempt in itertools.count():
            kept = (position for row, position in enumerate(positions) if row not in errors)
            good |= zip(kept, samples, strict=True)
            if not errors:
                break
            failures = {
                positions[row]: Failure.of(error, describe(origin.keys[positions[row]]))
                for row, error in errors.items()
            }
            if not self._skipper:
                row, error = next(iter(errors.items()))
                raise failures[row].exception().with_traceback(error.__traceback__) from None
            positions, others = list(failures), self._skipper.substitutes(ticket, attempt, failures)
            for position, key, seed in zip(positions, others.keys, others.seeds, strict=True):
                origin.keys[position], origin.seeds[position] = key, seed
            samples, errors = self._fetcher.fetch(others, one_by_one=True)
        return [good[position] for position in sorted(good)]


def _select_rows(recipe: Recipe, output: Output, keys: list[Any]) -> list[Any] | None:
    """The batch of a stock `TensorDataset`, without taking its tensors apart and stacking them."""
    torch, dataset = sys.modules.get("torch"), recipe.dataset
    if not torch or type(dataset) is not torch.utils.data.TensorDataset:
        return None
    is_plain = (
        recipe.batched
        and recipe.collate_fn is None
        and output.stacks_as_usual()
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
