"""The life of a worker process."""

import contextlib
import gc
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from potluck import _native, _worker_info
from potluck._messages import Dismissed
from potluck._seeding import Seeder
from potluck._workers.failure import Failure
from potluck._workers.recipe import Recipe
from potluck._workers.tasks import Tasks


@dataclass(frozen=True)
class WorkerConfig:
    number: int
    num_workers: int
    """0 in the helper process of a trainer without workers, which has no worker info."""
    seed: int
    trainer_pid: int
    uses_torch: bool
    is_endless: bool
    """Only then are the dataset's own generators seeded at the start. Those of a finite stream
    may have to shuffle alike in every worker, and a map-style dataset is seeded for each task."""


def work(control: Connection, recipe: Recipe, config: WorkerConfig) -> None:
    """Do tasks until dismissed. `control` is told None once ready, or the fatal failure."""
    with reporting(control, f"starting worker {config.number}"):
        seeder, link = become_worker(recipe, config), _native.Worker(control.fileno())
        tasks = Tasks(recipe, seeder, link, config.number)
        control.send(None)
    with reporting(control, f"worker {config.number}"):
        while not isinstance(task := link.next(wait=True), Dismissed):
            if task:
                tasks.do(task)


@contextlib.contextmanager
def reporting(control: Connection, doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with contextlib.suppress(OSError):
            control.send(Failure.of(error, doing))
        sys.exit(1)


def become_worker(recipe: Recipe, config: WorkerConfig) -> Seeder:
    """Make a new process a worker, and return the seeder for its tasks."""
    # Ctrl-C reaches the whole process group. The trainer alone answers it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    _native.die_with(config.trainer_pid)
    # Collecting the trainer's garbage here would run its finalizers twice, and copy its pages.
    gc.freeze()
    _native.keep_freed_memory()
    return set_up(recipe, config)


def set_up(recipe: Recipe, config: WorkerConfig) -> Seeder:
    """What every kind of worker does before its first task."""
    if config.uses_torch:
        _set_up_torch()

    Seeder(recipe.dataset if config.is_endless else None).seed(config.seed)
    if config.uses_torch:
        sys.modules["torch"].manual_seed(config.seed)
    if config.num_workers:
        whole = recipe.dataset if recipe.whole is None else recipe.whole
        _worker_info.set_worker_info(config.number, config.num_workers, config.seed, whole)
    if recipe.worker_init_fn is not None:
        recipe.worker_init_fn(config.number)
    return Seeder(recipe.dataset, recipe.collate_fn, seeds_devices=True)


def _set_up_torch() -> None:
    import torch
    from torch.utils.data._utils import collate, worker

    torch.set_num_threads(1)

    def stack_privately(batch: Any, **options: Any) -> Any:
        # In a worker torch stacks into /dev/shm, which is slow, may be small, and is not needed.
        info, worker._worker_info = worker._worker_info, None
        try:
            return collate.collate_tensor_fn(batch, **options)
        finally:
            worker._worker_info = info

    if collate.default_collate_fn_map[torch.Tensor] is collate.collate_tensor_fn:
        collate.default_collate_fn_map[torch.Tensor] = stack_privately
