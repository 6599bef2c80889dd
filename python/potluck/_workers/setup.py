"""What every kind of worker does before its first task."""

import sys
from dataclasses import dataclass
from typing import Any

from potluck._objects.search import held_generators
from potluck._random.generators import seed_as_torch
from potluck._random.seeding import Seeder
from potluck._support import worker_info
from potluck._support.loaded import is_instance
from potluck._workers.recipe import Recipe


@dataclass(frozen=True)
class WorkerConfig:
    number: int
    num_workers: int
    """0 in the helper process of a trainer without workers, which has no worker info."""
    seed: int
    trainer_pid: int
    uses_torch: bool
    is_endless: bool
    """Only for an endless stream are the dataset's own generators seeded at the start. A finite
    stream may have to shuffle alike in every worker, and an indexed dataset is seeded later."""
    seeds_as_torch: bool = False
    """Whether to seed as torch's loader does. If not, each generator gets a hash of `seed`, which
    must stay as it is for stored states."""
    tally_number: int = 0
    shares_stream: bool = False
    """Whether it reads a finite stream in a shared feed. Only then do the next two matter."""
    rank: tuple[int, int] = (0, 1)
    """The trainer's rank and world size."""
    is_persistent: bool = False


def set_up(recipe: Recipe, config: WorkerConfig) -> Seeder:
    """Seed the worker and run `worker_init_fn`. Returns the seeder for its tasks."""
    worker_info.tally_number = config.tally_number
    if config.uses_torch:
        _set_up_torch()
    if datasets := sys.modules.get("datasets.config"):
        # A shuffled stream of Hugging Face's sleeps for 5 s as it ends, so that Arrow's threads do
        # not hang an interpreter that exits. A worker that hangs then is killed anyway.
        vars(datasets)["SLEEP_TIME_ON_THREADS_SHUTDOWN"] = 0

    if config.seeds_as_torch:
        seed_as_torch(config.seed - config.number, config.number)
    else:
        Seeder(held_generators(recipe.dataset) if config.is_endless else ()).seed(config.seed)
        if config.uses_torch:
            sys.modules["torch"].manual_seed(config.seed)
    initialise(recipe, config)
    return Seeder(held_generators(recipe.dataset, recipe.collate_fn), seeds_devices=True)


def initialise(recipe: Recipe, config: WorkerConfig) -> None:
    """Give the worker its info, and run `worker_init_fn`."""
    if config.num_workers:
        whole = recipe.dataset if recipe.whole is None else recipe.whole
        worker_info.set_worker_info(config.number, config.num_workers, config.seed, whole)
    if recipe.worker_init_fn is not None:
        recipe.worker_init_fn(config.number)
        _update_copy(recipe)


def _update_copy(recipe: Recipe) -> None:
    """The base of a Hugging Face split is a copy of the split without its indices. That copy must
    get what `worker_init_fn` has done to the split."""
    split = recipe.whole
    while split is not recipe.dataset and is_instance(split, "torch.utils.data", "Subset"):
        split = split.dataset
    if split is not recipe.dataset and is_instance(split, "datasets", "Dataset"):
        vars(recipe.dataset).update(vars(split), _indices=None)


def _set_up_torch() -> None:
    import torch
    from torch.utils.data._utils import collate, worker

    torch.set_num_threads(1)

    def stack_privately(batch: Any, **options: Any) -> Any:
        # In a worker torch stacks into /dev/shm, which is slow, may be small, and is not needed.
        info, worker._worker_info = worker._worker_info, None
        try:
            # The result is contiguous there too, whatever the samples' layout.
            stacked = collate.collate_tensor_fn(batch, **options)
            return stacked.contiguous() if info else stacked
        finally:
            worker._worker_info = info

    if collate.default_collate_fn_map[torch.Tensor] is collate.collate_tensor_fn:
        collate.default_collate_fn_map[torch.Tensor] = stack_privately
