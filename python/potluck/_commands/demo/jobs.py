"""Runs copies of `train.py` side by side, and measures them."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from potluck._commands.demo.display import Progress
from potluck.errors import Internal

_PR_SET_CHILD_SUBREAPER = 36
_EXIT_SECONDS = 10


class Epoch(NamedTuple):
    loss: float
    seconds: float
    accuracy: float


class Outcome(NamedTuple):
    seconds: float
    cpu_seconds: float
    """The CPU time of the jobs, their workers and their hub, after the jobs' start-up."""
    epochs: list[list[Epoch]]
    """For each job, what it reported after each epoch."""


def run_jobs(title: str, commands: list[list[str]], epochs: int, folder: Path) -> Outcome:
    """Runs `python *command` in the folder for each command. All begin to train at once."""
    cpu_before = _finished_cpu_seconds()
    reports: list[list[Epoch]] = [[] for _ in commands]
    with adopting_orphans(), contextlib.ExitStack() as stack:
        progress = stack.enter_context(Progress(title, len(commands) * epochs))
        jobs = [stack.enter_context(_Job(command, epochs, folder)) for command in commands]
        cpu_before += sum(job.read_figures()[0] for job in jobs)
        began = time.monotonic()
        for job in jobs:
            job.begin_training()
        for _ in range(epochs):
            for job, report in zip(jobs, reports, strict=True):
                report.append(Epoch(*job.read_figures()))
                progress.advance()
        seconds = time.monotonic() - began
    return Outcome(seconds, _finished_cpu_seconds() - cpu_before, reports)


class _Job:
    def __init__(self, command: list[str], epochs: int, folder: Path) -> None:
        self._log: IO[str] = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        # torch's loader puts a socket in TMPDIR, and hangs if that makes a path of over 107 bytes.
        folders = {"POTLUCK_CACHE_DIR": str(folder / "cache"), "TMPDIR": "/proc/self/cwd"}
        # The job gets its own session, so that Ctrl-C reaches only the demo, which then cleans up.
        self._process = subprocess.Popen(
            [sys.executable, *command, f"--epochs={epochs}"],
            cwd=folder,
            env=os.environ | folders,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )

    def __enter__(self) -> "_Job":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._log, self._process:
            if failure:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)

    def begin_training(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def read_figures(self) -> list[float]:
        """The numbers on the next line that the job prints."""
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return list(map(float, line.split()))
        status = self._process.wait()
        self._log.seek(0)
        raise Internal(f"train.py ended with status {status}\n{self._log.read()}".rstrip())


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    """Makes a hub, which detaches itself, a child of this process. Leaving ends every child."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    try:
        yield
    finally:
        deadline = time.monotonic() + _EXIT_SECONDS
        with contextlib.suppress(ChildProcessError):
            while True:
                if os.waitpid(-1, os.WNOHANG)[0]:
                    continue
                if time.monotonic() > deadline:
                    for child in children(os.getpid()):
                        os.kill(child, signal.SIGKILL)
                time.sleep(0.02)


def children(parent: int) -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == parent:
                found.append(int(stat.parent.name))
    return found


def _finished_cpu_seconds() -> float:
    """The CPU time of all descendants that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
