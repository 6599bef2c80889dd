"""The processes of one run: its trainers, and the loader's server if it has one."""

import contextlib
import mmap
import multiprocessing
import os
import signal
import time

import numpy as np
import psutil

from . import datasets, loaders, usage

_PAGE = 4096
_MOST_BATCHES = 1 << 22
_PATIENCE = 120


class RunFailed(Exception):
    pass


class Deliveries:
    """When one trainer got each batch, in memory that it shares with the measuring process."""

    def __init__(self):
        self._words = memoryview(mmap.mmap(-1, 8 * _MOST_BATCHES)).cast("d")

    def __len__(self):
        return int(self._words[0])

    def take(self, batch):
        """Read one byte of each page, as a copy to a GPU would, and note the time."""
        array = np.asarray(batch[0])
        array.reshape(-1)[:: _PAGE // array.itemsize].tobytes()
        count = int(self._words[0]) + 1
        self._words[count] = time.monotonic()
        self._words[0] = count

    def times(self):
        return np.array(self._words[1 : len(self) + 1])

    def count_at(self, moment):
        """A batch that is under way counts in part, or short windows would be coarse."""
        times = self.times()
        return float(np.interp(moment, times, np.arange(1, len(times) + 1), left=0))


class Crew:
    """Forks the processes, starts them together, and ends them and all that they started.

    Each trainer runs `train(open_loader, deliveries, number)`.
    """

    def __init__(self, job, train):
        self._job, self._train = job, train
        self._module = loaders.module(job.loader)
        self._log = job.scratch / "log"
        self._processes = []
        self._serving = multiprocessing.Event()
        self.deliveries = [Deliveries() for _ in range(job.trainers)]

    def __enter__(self):
        os.environ["POTLUCK_DIR"] = str(self._job.scratch / "potluck")
        self._log.touch()
        self._arrived, self._start = multiprocessing.Semaphore(0), multiprocessing.Event()
        try:
            if hasattr(self._module, "serve"):
                self._fork(self._server)
            else:
                self._serving.set()
            for number in range(self._job.trainers):
                self._fork(self._trainer, number)
            for _ in self._processes:
                self.wait(lambda: self._arrived.acquire(timeout=0.05), "starting")
        except BaseException:
            self.__exit__()
            raise
        self.began = time.monotonic()
        self._start.set()
        return self

    def __exit__(self, *_):
        # This process adopts orphans, so a detached hub is among its descendants.
        while processes := usage.descendants():
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            for process in self._processes:
                process.join()
            psutil.wait_procs(processes, timeout=1)

    def wait(self, condition, doing, patience=_PATIENCE):
        deadline = time.monotonic() + patience
        while not condition():
            self.check()
            if time.monotonic() > deadline:
                self._fail(f"still {doing} after {patience} s")
            time.sleep(0.02)

    def check(self):
        if any(process.exitcode is not None for process in self._processes):
            self._fail("a process ended")

    def _fail(self, why):
        raise RunFailed("\n".join([why, *self._log.read_text().splitlines()[-25:]]))

    def _fork(self, role, *arguments):
        def main():
            os.nice(19)  # All alike, so that the measuring process gets the CPU when it wants it.
            with open(self._log, "ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            role(*arguments)

        self._processes.append(multiprocessing.Process(target=main))
        self._processes[-1].start()

    def _barrier(self):
        self._arrived.release()
        self._start.wait()

    def _server(self):
        self._barrier()
        _kept = self._module.serve(self._job, self._serving.set)
        _stay()

    def _trainer(self, number):
        dataset = datasets.build(self._job) if self._module.TRAINERS_HOLD_DATA else None
        opened = []  # Keeps a loader open after its trainer has finished.

        def open_loader(job=self._job):
            opened.append(self._module.open_loader(job, dataset, number))
            return opened[-1]

        self._barrier()
        self._serving.wait()
        self._train(open_loader, self.deliveries[number], number)
        _stay()


def read_for_ever(open_loader, deliveries, _number):
    loader = open_loader()
    while True:
        for batch in loader:
            deliveries.take(batch)


def _stay():
    while True:
        signal.pause()
