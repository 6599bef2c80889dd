"""Prepares each batch when it is asked for, as torch does with `num_workers=0`."""

import contextlib
import itertools
import sys
from typing import Any

import numpy as np

from potluck import _images, _native
from potluck._loader.sources.base import Delivery, Pass, Ticket
from potluck._loader.sources.skipping import Skipper
from potluck._objects.search import held_generators
from potluck._random.seeding import Seeder
from potluck._samples.codec import ANY_OBJECT
from potluck._samples.output import OUTPUTS, Output
from potluck._samples.pickling import is_plain_tensor
from potluck._support.messages import Origin
from potluck._workers.failure import Failure
from potluck._workers.fetch import Fetcher
from potluck._workers.recipe import Recipe, describe
from potluck._workers.stateful import Tracker


class _Inline:
    def __init__(self, current: Pass, *seeded: object) -> None:
        """The generators that the `seeded` objects hold are seeded along with the global ones."""
        plan = current.plan
        self._pass, self._recipe = current, plan.recipe(is_shared=False)
        self._output = OUTPUTS[plan.output]
        # Without a seed, the dataset draws from the trainer's generators, as in torch.
        self._seeder = Seeder(held_generators(*seeded)) if plan.is_seeded_by_row else None

    def next(self, timeout: float) -> Delivery | None:
        while ticket := self._pass.ticket(None):
            try:
                preserved = self._seeder.preserved() if self._seeder else contextlib.nullcontext()
                with preserved, _images.Native():
                    if delivery := self._prepare(ticket):
                        return delivery
            except Exception:
                self._pass.settle(ticket, b"", delivered=False)
                raise
        return None

    def _prepare(self, ticket: Ticket) -> Delivery | None:
        raise NotImplementedError

    def _collate(self, ticket: Ticket, samples: Any) -> Any:
        if self._seeder and self._recipe.collate_fn is not None:
            self._seeder.seed(self._pass.seed_for("collate", ticket.number))
        return self._recipe.batch_of(samples, self._output)


class InlineStream(_Inline):
    def __init__(self, current: Pass) -> None:
        super().__init__(current)
        plan = current.plan
        self._tracker = Tracker(plan.dataset, plan.positions[0].state if plan.positions else None)
        # torch asks a stream for its iterator in `iter()`. With `seed=`, that waits to be seeded.
        self._stream = None if self._seeder else iter(self._tracker)

    def _prepare(self, ticket: Ticket) -> Delivery | None:
        if self._seeder:
            self._seeder.seed(self._pass.seed_for("stream", ticket.number))
        self._stream = self._stream or iter(self._tracker)
        samples = self._recipe.next_samples(self._stream, self._pass.plan.keys.batch_size)
        ticket.source_state = self._tracker.snapshot()
        ticket.is_stateful = self._tracker.is_stateful
        batch = self._collate(ticket, samples) if samples else None
        if self._pass.accepts(ticket, is_empty=not samples):
            return Delivery(batch, ticket, b"", [], 0, len(samples), 0)
        return None


class InlineRows(_Inline):
    def __init__(self, current: Pass) -> None:
        super().__init__(current, current.plan.dataset, current.plan.collate_fn)
        self._fetcher, self._skipper = Fetcher(self._recipe, self._seeder), Skipper(current)

    def _prepare(self, ticket: Ticket) -> Delivery:
        keys, seeds, together = ticket.listed(), [], self._recipe.seeds_together
        if self._seeder:
            seeds = _native.sample_seeds(
                keys, ANY_OBJECT.dump_key, self._pass.seed, ticket.position, together
            )
        origin, skipped = Origin(keys, seeds), 0
        if columns := _select_rows(self._recipe, self._output, keys):
            batch = [self._output.adopt(column, None) for column in columns]
        else:
            samples, errors = self._fetcher.fetch(origin)
            if errors and not self._recipe.skips_errors:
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
        # A negative or wrong index is left to the dataset, which counts from the end or names it.
        with contextlib.suppress(IndexError, OverflowError, RuntimeError):
            rows = torch.from_numpy(np.array(keys, np.int64))
            return [tensor.index_select(0, rows) for tensor in dataset.tensors]
    return None
