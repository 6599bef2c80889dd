"""The life of a worker process."""

import contextlib
import gc
import signal
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection

from potluck import _native
from potluck._support.messages import Dismissed
from potluck._workers.failure import Failure
from potluck._workers.recipe import Recipe
from potluck._workers.setup import WorkerConfig
from potluck._workers.tasks import Tasks


def work(control: Connection, recipe: Recipe, config: WorkerConfig) -> None:
    """Do tasks until dismissed. Send `Tasks.first_draws`, or a fatal failure, to `control`."""
    with reporting(control, f"starting worker {config.number}"):
        become_worker(config)
        link = _native.Worker(control.fileno())
        tasks = Tasks(recipe, config, link)
        control.send(tasks.first_draws)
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


def become_worker(config: WorkerConfig) -> None:
    # Ctrl-C reaches the whole process group. The trainer alone answers it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    _native.die_with(config.trainer_pid)
    # Collecting the trainer's garbage here would run its finalizers twice, and copy its pages.
    gc.freeze()
    _native.keep_freed_memory()
