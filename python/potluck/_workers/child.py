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
from potluck._seeding import Seeder
from potluck._workers.failure import Failure
from potluck._workers.recipe import Recipe
from potluck._workers.tasks import Tasks


@dataclass(frozen=True)
class Badge:
    """Who a worker is."""

    number: int
    num_workers: int
    seed: int
    trainer_pid: int
    uses_torch: bool
    is_endless: bool
    """Only then are the dataset's own generators seeded at the start. Those of a finite stream
    may have to shuffle alike in every worker, and a map-style dataset is seeded for each task."""
    drop_last: bool


def work(control: Connection, recipe: Recipe, badge: Badge) -> None:
    """Do tasks until dismissed. `control` is told None once ready, or the fatal failure."""
    with reporting(control, f"starting worker {badge.number}"):
        seeder, link = settle_in(recipe, badge), _native.Worker(control.fileno())
        tasks = Tasks(recipe, seeder, link, badge.drop_last)
        control.send(None)
    with reporting(control, f"worker {badge.number}"):
        while (task := link.next(wait=True)) != ("dismissed",):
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


def settle_in(recipe: Recipe, badge: Badge) -> Seeder:
    """Make a new process a worker, and return the seeder for its tasks."""
    # Ctrl-C reaches the whole process group. The trainer alone answers it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    _native.die_with(badge.trainer_pid)
    # Collecting the trainer's garbage here would run its finalizers twice, and copy its pages.
    gc.freeze()
    return take_post(recipe, badge)


def take_post(recipe: Recipe, badge: Badge) -> Seeder:
    """What every kind of worker does before its first task."""
    if badge.uses_torch:
        _set_up_torch()

    Seeder(recipe.dataset if badge.is_endless else None).seed(badge.seed)
    if badge.uses_torch:
        sys.modules["torch"].default_generator.manual_seed(badge.seed)
    info = _worker_info.WorkerInfo(badge.number, badge.num_workers, badge.seed, recipe.dataset)
    _worker_info.set_worker_info(info)
    if recipe.worker_init_fn is not None:
        recipe.worker_init_fn(badge.number)
    return Seeder(recipe.dataset, recipe.collate_fn)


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
