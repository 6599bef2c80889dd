"""One process per framework imports it once, and forks the processes of each run."""

import ctypes
import gc
import importlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from . import loaders

_PR_SET_CHILD_SUBREAPER = 36


class Hosts:
    def __init__(self):
        self._pools = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pool in self._pools.values():
            pool.shutdown()

    def run(self, method, job):
        """The figures from `measure(job)` in the module named `method`."""
        framework = loaders.LOADERS[job.loader].framework
        if framework not in self._pools:
            spawn = multiprocessing.get_context("spawn")
            self._pools[framework] = ProcessPoolExecutor(1, spawn, _prepare)
        return self._pools[framework].submit(_run, method, job).result()


def _prepare():
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}
    multiprocessing.set_start_method("fork", force=True)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _run(method, job):
    loaders.module(job.loader)
    measure = importlib.import_module(f".{method}", __package__).measure
    gc.collect()
    gc.freeze()  # Or each fork's first collection would copy the imported objects.
    with tempfile.TemporaryDirectory(prefix="peers") as scratch:
        return measure(replace(job, scratch=Path(scratch)))
