"""Calls a map-style dataset. Every row is made here, from a key and a seed."""

from collections.abc import Collection, MutableSequence
from typing import Any

from potluck._random.seeding import Seeder
from potluck._support.messages import Origin
from potluck._workers.recipe import Recipe, describe
from potluck.errors import Internal

Errors = dict[int, Exception]


class Fetcher:
    """Workers and the trainer's own process both fetch through this class.

    Without a seeder, or for an origin without seeds, it reads as torch's loader does: it leaves
    the random generators alone, and makes no call that torch would not make.
    """

    def __init__(self, recipe: Recipe, seeder: Seeder | None) -> None:
        self._recipe, self._seeder = recipe, seeder
        self._ignores_seed = recipe.ignores_seed
        self.progress: MutableSequence[int] = [0]
        """Its first entry is 1 plus the row being read, so the hub can name a deadly sample."""

    def fetch(
        self, origin: Origin, deadly: Collection[int] = (), one_by_one: bool = False
    ) -> tuple[Any, Errors]:
        """Return the samples that could be prepared, and the exception of each other row."""
        recipe, seeder = self._recipe, self._seeder if origin.seeds else None
        stops_at_error = not (seeder or recipe.skips_errors)
        if recipe.seeds_together and not (one_by_one or deadly):
            if seeder:
                seeder.seed(origin.seeds[0])
            if not recipe.fetches_batches:
                return self._fetch_rows(origin, (), None, stops_at_error)
            try:
                return recipe.dataset.__getitems__(origin.keys), {}
            except Exception:
                if stops_at_error:
                    raise
                # Find the samples to blame. If there are none, a seeded batch fails as a whole,
                # because rows that were seeded one by one are not those that were asked for.
                samples, errors = self._fetch_rows(origin, (), seeder)
                if seeder and not errors:
                    raise
                return samples, errors
        if seeder and self._ignores_seed and len(origin.keys) > 1:
            # Seeding takes longer than a tiny sample does, and changes nothing if none draws.
            with seeder.watching() as has_drawn:
                fetched = self._fetch_rows(origin, deadly, None)
            if not has_drawn:
                return fetched
            self._ignores_seed = False
        return self._fetch_rows(origin, deadly, seeder, stops_at_error)

    def _batch_of_one(self, key: Any) -> Any:
        fetched = self._recipe.dataset.__getitems__([key])
        return fetched[0] if isinstance(fetched, list) else fetched

    def _fetch_rows(
        self,
        origin: Origin,
        deadly: Collection[int],
        seeder: Seeder | None,
        stops_at_error: bool = False,
    ) -> tuple[list[Any], Errors]:
        recipe, progress = self._recipe, self.progress
        get = self._batch_of_one if recipe.fetches_batches else recipe.dataset.__getitem__
        samples, errors = [], {}
        for row, key in enumerate(origin.keys):
            progress[0] = row + 1
            try:
                if row in deadly:
                    raise Internal(f"{describe(key)} killed its worker three times")
                if seeder:
                    seeder.seed(origin.seeds[row])
                samples.append(get(key))
            except Exception as error:
                errors[row] = error
                if stops_at_error:
                    break
        progress[0] = 0
        return samples, errors
