"""Separately started trainers that begin on a common signal, for the demo and the benchmarks.

Orders and reports are lines of JSON on a trainer's standard input and output.
"""

import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from potluck._commands.demo.errors import DemoError

Message = dict[str, Any]

_PR_SET_CHILD_SUBREAPER = 36
_EXIT_SECONDS = 10
# Each trainer would otherwise start a math thread per core.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def serve(job: Callable[..., Iterator[Message]]) -> None:
    """The trainer's side: run `job` for each order. An empty line says that it is idle."""
    print(flush=True)
    for order in sys.stdin:
        for report in job(**json.loads(order)):
            print(json.dumps(report), flush=True)
        print(flush=True)


class _Trainer:
    def __init__(self, arguments: list[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._partial = b""
        # It gets its own session, so that Ctrl-C reaches only the parent, which then cleans up.
        self.process = subprocess.Popen(
            [sys.executable, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            env=os.environ | _ONE_THREAD,
            start_new_session=True,
        )

    def fileno(self) -> int:
        assert self.process.stdout
        return self.process.stdout.fileno()

    def send(self, order: Message) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # `check` will say why.
            self.process.stdin.write(json.dumps(order).encode() + b"\n")

    def lines(self) -> list[bytes]:
        *lines, self._partial = (self._partial + os.read(self.fileno(), 1 << 16)).split(b"\n")
        return lines

    def check(self) -> None:
        if (status := self.process.poll()) is not None:
            self._log.seek(0)
            log = self._log.read().decode(errors="replace")
            raise DemoError(f"a trainer ended with status {status}\n{log}".rstrip())

    def close(self, kill: bool) -> None:
        with self._log, self.process:
            if kill:
                self.process.kill()


class Trainers:
    """Runs `count` copies of `python *arguments`. Leaving ends every child of this process."""

    def __init__(self, arguments: list[str], count: int) -> None:
        self._arguments, self._count = arguments, count
        self._trainers: list[_Trainer] = []

    def __enter__(self) -> "Trainers":
        # The hub detaches itself. Adopting it lets this process measure it and wait for it.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            for _ in range(self._count):
                self._trainers.append(_Trainer(self._arguments))
            list(self._reports(self._trainers))
            on_failure.pop_all()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for trainer in self._trainers:
            trainer.close(kill=kind is not None)
        _reap_children()

    def run(self, orders: list[Message]) -> Iterator[tuple[int, Message]]:
        """Give the first trainers an order each, and yield their numbered reports."""
        for trainer, order in zip(self._trainers, orders, strict=False):
            trainer.send(order)
        return self._reports(self._trainers[: len(orders)])

    def _reports(self, trainers: list[_Trainer]) -> Iterator[tuple[int, Message]]:
        busy = list(trainers)
        while busy:
            # The wait has a timeout, because a dead trainer's children may keep its pipe open.
            for trainer in select.select(busy, [], [], 0.5)[0]:
                for line in trainer.lines():
                    if line:
                        yield trainers.index(trainer), json.loads(line)
                    else:
                        busy.remove(trainer)
            for trainer in busy:
                trainer.check()


def finished_cpu_seconds() -> float:
    """The CPU time of all descendants that have ended: trainers, workers and hubs."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def children(parent: int) -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == parent:
                found.append(int(stat.parent.name))
    return found


def _reap_children() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            if time.monotonic() > deadline:
                for child in children(os.getpid()):
                    os.kill(child, signal.SIGKILL)
            time.sleep(0.02)
