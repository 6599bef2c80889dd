"""The user's code, and how to call it."""

import reprlib
import sys
from collections.abc import Callable, Collection, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any

from potluck._seeding import Seeder
from potluck.errors import Internal


@dataclass(frozen=True)
class Recipe:
    dataset: Any
    collate_fn: Callable[[Any], Any] | None
    """None for default collation, which is done as rows are copied."""
    worker_init_fn: Callable[[int], object] | None
    batched: bool
    fetches_batches: bool
    """Whether the dataset's `__getitems__` is used."""
    seeds_each_sample: bool
    """Otherwise a task is seeded once, which costs less."""
    plain_only: bool = False
    """Whether samples, keys and errors may cross hosts, and so must be nothing but data."""

    def collate(self, samples: Any) -> Any:
        assert self.collate_fn is not None
        return self.collate_fn(samples if self.batched else samples[0])


def has_getitems(dataset: Any) -> bool:
    """Whether fetching a batch is anything more than fetching each of its samples."""
    data = sys.modules.get("torch.utils.data")
    while data and type(dataset) is data.Subset:
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


def describe(key: object) -> str:
    return f"dataset[{reprlib.repr(key)}]"


class Fetcher:
    """Calls the dataset. Without a seeder, it leaves the random generators alone."""

    def __init__(self, recipe: Recipe, seeder: Seeder | None) -> None:
        self._recipe = recipe
        self._seeder = seeder

    def fetch(
        self,
        keys: list[Any],
        seeds: Sequence[int],
        progress: MutableSequence[int],
        deadly: Collection[int] = (),
        one_by_one: bool = False,
    ) -> tuple[Any, dict[int, Exception]]:
        """Return the samples that could be prepared, and the exception of each other row.

        `progress[0]` is kept at 1 plus the row in hand.
        """
        if self._seeder and keys and not self._recipe.seeds_each_sample:
            self._seeder.seed(seeds[0])
        if not self._recipe.fetches_batches or one_by_one or deadly:
            return self._one_by_one(keys, seeds, progress, deadly)
        try:
            return self._recipe.dataset.__getitems__(keys), {}
        except Exception:
            # Find the samples to blame. If there are none, the batch as a whole is.
            samples, errors = self._one_by_one(keys, seeds, progress, ())
            if not errors:
                raise
            return samples, errors

    def _batch_of_one(self, key: Any) -> Any:
        fetched = self._recipe.dataset.__getitems__([key])
        return fetched[0] if isinstance(fetched, list) else fetched

    def _one_by_one(
        self,
        keys: list[Any],
        seeds: Sequence[int],
        progress: MutableSequence[int],
        deadly: Collection[int],
    ) -> tuple[list[Any], dict[int, Exception]]:
        seeder = self._seeder if self._recipe.seeds_each_sample else None
        get = (
            self._batch_of_one if self._recipe.fetches_batches else self._recipe.dataset.__getitem__
        )
        samples, errors = [], {}
        for row, key in enumerate(keys):
            progress[0] = row + 1
            try:
                if row in deadly:
                    raise Internal(f"{describe(key)} killed its worker three times")
                if seeder:
                    seeder.seed(seeds[row])
                samples.append(get(key))
            except Exception as error:
                errors[row] = error
        progress[0] = 0
        return samples, errors
