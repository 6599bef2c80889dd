"""Separately started trainers that begin on a common signal.

Orders and reports are lines of JSON on a trainer's standard input and output.
"""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from potluck._commands.demo.jobs import adopting_orphans

Message = dict[str, Any]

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
            raise RuntimeError(f"a trainer ended with status {status}\n{log}".rstrip())

    def close(self, failure: object, *_: object) -> None:
        with self._log, self.process:
            if failure:
                self.process.kill()


class Trainers:
    """Runs `count` copies of `python *arguments`. Leaving ends every child of this process."""

    def __init__(self, arguments: list[str], count: int) -> None:
        self._arguments, self._count = arguments, count
        self._trainers: list[_Trainer] = []

    def __enter__(self) -> "Trainers":
        with contextlib.ExitStack() as stack:
            stack.enter_context(adopting_orphans())
            for _ in range(self._count):
                self._trainers.append(trainer := _Trainer(self._arguments))
                stack.push(trainer.close)
            list(self._reports(self._trainers))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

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
