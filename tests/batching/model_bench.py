"""A model that tests steer through its inputs and watch through files."""

import functools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from potluck.batching import SharedModel

# A batch with one of these values waits for the gate, raises, kills its process, or is slow.
BLOCK, RAISE, CRASH, SLOW = -1, -2, -3, -4


def load_doubler(folder):
    def note(file, line):
        with open(f"{folder}/{file}", "a") as log:
            log.write(f"{line}\n")

    def double(batch):
        note("batches", " ".join(str(row.flat[0]) for row in batch))
        if RAISE in batch:
            raise KeyError("bad row")
        if CRASH in batch:
            os.kill(os.getpid(), signal.SIGKILL)
        if SLOW in batch:
            time.sleep(0.02)
        while BLOCK in batch and not os.path.exists(f"{folder}/gate"):
            time.sleep(0.005)
        return batch * 2

    note("loads", os.getpid())
    return double


def rows(*values, width=1):
    return np.array(values)[:, None].repeat(width, axis=1)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


class Bench:
    def __init__(self, folder):
        self.folder = folder
        self.threads = ThreadPoolExecutor(32)
        self._models, self._processes = [], []

    def model(self, load=None, name="model", **options):
        load = load or functools.partial(load_doubler, str(self.folder))
        self._models.append(SharedModel(name, load, **options))
        return self._models[-1]

    def script(self, text):
        """Runs a script file, with pipes to talk to it."""
        path = self.folder / f"script{len(self._processes)}.py"
        path.write_text(text)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._processes.append(subprocess.Popen([sys.executable, "-u", path], **pipes))
        return self._processes[-1]

    def _lines(self, file):
        path = self.folder / file
        return path.read_text().splitlines() if path.exists() else []

    def loads(self):
        return [int(pid) for pid in self._lines("loads")]

    def batches(self):
        return [[int(value) for value in line.split()] for line in self._lines("batches")]

    def occupy(self, model):
        """Keeps the model in a batch until `release`."""
        future = self.threads.submit(model, rows(BLOCK))
        wait_until(lambda: any(BLOCK in batch for batch in self.batches()))
        return future

    def enqueue(self, model, *inputs):
        """Queues calls, in this order, behind an occupied model."""
        futures, before = [], model.stats()["queued_calls"]
        for batch in inputs:
            futures.append(self.threads.submit(model, batch))
            wait_until(lambda: model.stats()["queued_calls"] == before + len(futures))
        return futures

    def release(self):
        (self.folder / "gate").touch()

    def tear_down(self):
        self.release()
        for process in self._processes:
            with process:
                process.kill()
        self.threads.shutdown()
        for model in self._models:
            model.close()
