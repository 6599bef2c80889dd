"""Prepares each batch when it is asked for, as torch does with `num_workers=0`."""

import contextlib
import itertools
import sys
from typing import Any

import numpy as np

from potluck import _images, _native
from potluck._loader.orders.base import Delivery, Pass, Ticket
from potluck._loader.skipping import Skipper
from potluck._random.seeding import Seeder
from potluck._samples.codec import ANY_OBJECT
from potluck._samples.output import OUTPUTS, Output
from potluck._samples.pickling import is_plain_tensor
from potluck._support.messages import Origin
from potluck._workers.failure import Failure
from potluck._workers.fetch import Fetcher
from potluck._workers.recipe import Recipe, describe
from potluck._workers.stateful import Place, Tracker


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
        self._tracker = Tracker(plan.dataset, (plan.places or [Place()])[0].mark)
        # torch asks a stream for its iterator in `iter()`. With `seed=`, that is seeded too.
        self._stream = iter(self._tracker) if plan.is_stream and not self._seeder else None

    def next(self, timeout: float) -> Delivery | None:
        prepare = self._draw if self._pass.plan.is_stream else self._fetch
        while ticket := self._pass.ticket(None):
            try:
                preserved = self._seeder.preserved() if self._seeder else contextlib.nullcontext()
                with preserved, _images.Native():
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
        self._stream, keys = self._stream or iter(self._tracker), self._pass.plan.keys
        samples = list(itertools.islice(self._stream, keys.batch_size))
        if keys.drop_last and len(samples) < keys.batch_size:
            samples = []
        ticket.mark, ticket.is_stateful = self._tracker.mark(), self._tracker.is_stateful
        batch = self._collate(ticket, samples) if samples else None
        if self._pass.accepts(ticket, is_empty=not samples):
            return Delivery(batch, ticket, b"", [], 0, len(samples), 0)
        return None

    def _fetch(self, ticket: Ticket) -> Delivery:
        keys, seeds, together = ticket.listed(), [], self._recipe.seeds_together
        if self._seeder:
            seeds = _native.sample_seeds(
                keys, ANY_OBJECT.dump_key, self._pass.seed, ticket.position, together
            )
        origin, skipped = Origin(keys, seeds), 0
        if columns := _select_rows(self._recipe, self._output, keys):
            batch = [self._output.adopt(column, None) for column in columns]
        else:
            fetch = self._fetcher.fetch if self._seeder else self._fetcher.fetch_as_torch
            samples, errors = fetch(origin)
            if errors and not self._skipper:
                row, error = next(iter(errors.items()))
                raise _named(error, keys[row])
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
        """Fill the places of the samples that failed, in `origin` too."""
        good: dict[int, Any] = {}
        positions = list(range(len(origin.keys)))
        for attempt in itertools.count():
            kept = (position for row, position in enumerate(positions) if row not in errors)
            good |= zip(kept, samples, strict=True)
            if not errors:
                break
            assert self._skipper
            failures = {
                positions[row]: Failure.of(error, describe(origin.keys[positions[row]]))
                for row, error in errors.items()
            }
            positions, others = list(failures), self._skipper.substitutes(ticket, attempt, failures)
            for position, key, seed in zip(positions, others.keys, others.seeds, strict=True):
                origin.keys[position], origin.seeds[position] = key, seed
            samples, errors = self._fetcher.fetch(others, one_by_one=True)
        return [good[position] for position in sorted(good)]


def _named(error: Exception, key: Any) -> BaseException:
    """The dataset's own exception, which a script may look into, with a note of the sample."""
    if isinstance(error, StopIteration):
        # It would end the training loop as if the pass were complete.
        return Failure.of(error, describe(key)).exception()
    error.__notes__ = [*getattr(error, "__notes__", ()), f"{describe(key)} failed"]
    return error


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
