"""What a loader does, resolved from its arguments. Nothing below the loader reads anything else."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from potluck import _native
from potluck._fingerprint import only_seeds
from potluck._loader import base
from potluck._loader.index_map import IndexMap, Integers, peel, places_in
from potluck._loader.keys import Keys
from potluck._samples.codec import ANY_OBJECT, DATA_ONLY
from potluck._workers.recipe import Recipe, has_getitems
from potluck._workers.stateful import Place
from potluck.errors import InvalidArgument


@dataclass(frozen=True)
class Share:
    name: str
    window_bytes: int
    window_limit: int
    """The largest window of another job's choosing that this job's memory limit allows."""
    endpoint: _native.Endpoint | None


@dataclass(frozen=True)
class Workers:
    count: int
    executor: str | None
    context: Any
    """The user's `multiprocessing` context, or that module itself."""
    persistent: bool
    prefetch_factor: int
    in_order: bool
    timeout: float


@dataclass(frozen=True)
class Plan:
    dataset: Any
    is_stream: bool
    keys: Keys
    order: str
    is_order_given: bool
    """Whether `order=` says so. Otherwise it is the default for these arguments."""
    seed: int | None
    skips_errors: bool
    collate_fn: Callable[[Any], Any] | None
    worker_init_fn: Callable[[int], object] | None
    workers: Workers
    share: Share | None
    vouched: str | None
    """The text of `fingerprint=`."""
    output: str
    pin_memory: bool
    pin_memory_device: str
    record: Path | None
    replay: Path | None
    whole: Any = None
    """The dataset that the user passed, if `dataset` is now the base under it."""
    layers: int = 0
    """How many subsets lie between those two."""
    index_map: IndexMap | None = None
    places: tuple[Place, ...] = ()
    """For each worker, where a resumed stateful stream begins."""

    @property
    def is_seeded_by_row(self) -> bool:
        """Whether each row has a seed that Potluck chooses, even in a loader that works alone."""
        return self.seed is not None or bool(self.record or self.replay)

    @property
    def is_drawn(self) -> bool:
        """Whether the feed may draw the pass's samples, with replacement."""
        return self.order == "any" and self.keys.draws_with_replacement

    def on_base(self, known: IndexMap | None) -> "Plan":
        """The plan of one pass. Subsets are read anew each time, since a script may change them."""
        if self.order != "any" or self.is_drawn:
            return self
        plan, keys = self, None
        if self.keys.is_subset_shuffle:
            keys = places_in(self.dataset, self.keys.sampler.indices)
            if keys is None:
                raise InvalidArgument("order='any' needs a sampler of indices into the dataset")
        # A Flight client reads all of a feed's dataset, so across hosts that must be the user's.
        if self.share and not self.share.endpoint:
            plan, keys = self._peeled(keys)
        if keys is None:
            return self
        index_map = IndexMap.of(keys, len(plan.dataset), known)
        if index_map.fits:
            return replace(plan, index_map=index_map)
        if self.keys.is_subset_shuffle:
            raise InvalidArgument("the sampler repeats an index too often for order='any'")
        return self

    def _peeled(self, keys: Integers | None) -> tuple["Plan", Integers | None]:
        plan = self
        # A worker_init_fn that changes the user's dataset would not reach a copy of it.
        may_copy = self.worker_init_fn is None or only_seeds(self.worker_init_fn)
        while layer := peel(plan.dataset, may_copy):
            inner, indices = layer
            if keys is None and (self.keys.span or 0) > len(indices):
                break
            keys = indices if keys is None else indices[keys]
            plan = replace(plan, dataset=inner, whole=self.dataset, layers=plan.layers + 1)
        return plan, keys

    def under(self, layers: int) -> "Plan":
        """The plan for the dataset that lies under so many subsets."""
        dataset = self.dataset
        for _ in range(layers):
            if not (layer := peel(dataset)):
                raise InvalidArgument("the record is that of a subset, and this dataset is none")
            dataset = layer[0]
        return replace(self, dataset=dataset, whole=self.dataset, layers=layers)

    def recipe(self, is_shared: bool) -> Recipe:
        fetches_batches = self.keys.is_batched and has_getitems(self.dataset)
        # Seeding a batch once costs less, and will do if no row has to be made again alone.
        seeds_rows = is_shared or self.is_seeded_by_row
        endpoint = self.share.endpoint if is_shared and self.share else None
        return Recipe(
            dataset=self.dataset,
            collate_fn=self.collate_fn,
            worker_init_fn=self.worker_init_fn,
            batched=self.keys.is_batched,
            drop_last=self.keys.drop_last,
            fetches_batches=fetches_batches,
            seeds_together=fetches_batches or not seeds_rows,
            skips_errors=self.skips_errors,
            is_shared=is_shared,
            codec=ANY_OBJECT if endpoint is None or endpoint.allow_pickle else DATA_ONLY,
            is_vouched=bool(self.vouched),
            whole=self.whole,
            output=self.output,
            places=self.places,
        )

    def count_batches(self) -> int:
        if self.is_stream:
            return base.count_batches(len(self.dataset), self.keys.batch_size, self.keys.drop_last)
        return len(self.keys.source)
