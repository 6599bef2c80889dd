"""What a loader does, resolved from its arguments. Nothing below the loader reads anything else."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from potluck import _native
from potluck._loader import base
from potluck._loader.index_map import IndexMap
from potluck._loader.keys import Keys
from potluck._samples.codec import ANY_OBJECT, DATA_ONLY
from potluck._workers.recipe import Recipe, has_getitems
from potluck._workers.stateful import StreamPosition


@dataclass(frozen=True)
class Share:
    name: str
    window_bytes: int
    window_limit: int
    """Another job may ask for a larger window. This job's memory limit allows at most this one."""
    is_window_given: bool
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
    positions: tuple[StreamPosition, ...] = ()
    """For each worker, where a resumed stateful stream begins."""

    @property
    def is_seeded_by_row(self) -> bool:
        """Whether each row has a seed that Potluck chooses, even in a loader that works alone."""
        return self.seed is not None or bool(self.record or self.replay)

    @property
    def is_finite_stream(self) -> bool:
        """Whether each worker iterates over the dataset for this loader alone, as in torch."""
        return self.is_stream and self.order != "latest"

    def recipe(self, is_shared: bool) -> Recipe:
        fetches_batches = self.keys.is_batched and has_getitems(self.dataset)
        # Seeding a batch once costs less, and will do if no row has to be made again alone.
        seeds_rows = is_shared or self.is_seeded_by_row
        may_leave_host = is_shared and not self.is_finite_stream
        endpoint = self.share.endpoint if may_leave_host and self.share else None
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
            positions=self.positions,
        )

    def count_batches(self) -> int:
        if self.is_stream:
            return base.count_batches(len(self.dataset), self.keys.batch_size, self.keys.drop_last)
        return len(self.keys.source)
