"""A trainer's handle on one of its child processes."""

import errno
import faulthandler
import itertools
import multiprocessing.process
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any

from potluck._workers.failure import Failure
from potluck.errors import Internal

# Long enough for an idle worker to flush its files and exit.
_GRACE_SECONDS = 0.5
# This signal asks a child for its stack. By default it is ignored, so it is harmless to a child
# that has not installed its handler yet.
_STACK_SIGNAL = signal.SIGWINCH
_STACK_BYTES = 1 << 16


class Child:
    """Runs `target(pipe, *arguments)`, by `multiprocessing`, as torch starts its workers."""

    def __init__(self, context: Any, target: Callable[..., None], *arguments: Any) -> None:
        try:
            self.pipe, far = context.Pipe()
            self._stacks, far_stacks = context.Pipe(duplex=False)
            with far, far_stacks:
                given = far_stacks, target, far, *arguments
                process = context.Process(target=_run, args=given, daemon=True)
                process.start()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN):
                raise
            raise Internal(
                f"Potluck could not start a worker: {error}. Lower num_workers, or raise the "
                "limit on descriptors (`ulimit -n`), processes (`ulimit -u`) or memory"
            ) from error
        # `multiprocessing` terminates all known children at exit, even in a process that the
        # trainer has forked. So it must not know this one.
        multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]
        self._process = process
        self.pid: int = process.pid

    def messages(self) -> list[Any]:
        """What it has sent. Raises its failure, if it has reported one."""
        messages = []
        try:
            while self.pipe.poll():
                messages.append(self.pipe.recv())
        except (EOFError, OSError):
            pass
        for message in messages:
            if isinstance(message, Failure):
                raise message.exception()
        return messages

    def is_alive(self) -> bool:
        return self._process.exitcode is None

    def stack(self) -> str:
        """Where it is, innermost call first. This works while it holds the GIL or is in C code."""
        if not self.is_alive():
            return ""
        # A terminal sends the signal too, when it is resized.
        self._read_stacks(0)
        os.kill(self.pid, _STACK_SIGNAL)
        lines = self._read_stacks(_GRACE_SECONDS).splitlines()
        # The frames below `_run` are those of the trainer that it was forked from.
        inner = itertools.takewhile(lambda line: __file__ not in line, lines)
        return "\n".join(inner)

    def _read_stacks(self, seconds: float) -> str:
        text = b""
        while self._stacks.poll(0.02 if text else seconds):
            if not (more := os.read(self._stacks.fileno(), _STACK_BYTES)):
                break
            text += more
        return text.decode(errors="replace")

    def kill(self) -> None:
        self._process.kill()

    def dismiss(self) -> None:
        """Hang up, although other children may have inherited the pipe."""
        if not self.pipe.closed:
            borrowed = socket.socket(fileno=self.pipe.fileno())
            borrowed.shutdown(socket.SHUT_RDWR)
            borrowed.detach()
            self.pipe.close()

    def end(self, deadline: float = 0) -> str:
        """Reap it, killing it if it outlives the deadline, and say how it ended."""
        self.dismiss()
        self._stacks.close()
        self._process.join(max(0, deadline - time.monotonic()))
        if self.is_alive():
            self._process.kill()
            # A process in uninterruptible sleep dies only when that ends.
            self._process.join(_GRACE_SECONDS)
        code = self._process.exitcode
        if code is None:
            return "ended"
        self._process.close()
        if code >= 0:
            return f"exited with status {code}"
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def makes_threads(context: Any) -> bool:
    """True for a context whose "processes" are threads, as MONAI has. Only torch can use it."""
    return isinstance(context.Process, type) and issubclass(context.Process, threading.Thread)


def _run(stacks: Connection, target: Callable[..., None], *arguments: Any) -> None:
    os.set_blocking(stacks.fileno(), False)
    faulthandler.register(_STACK_SIGNAL, stacks.fileno(), all_threads=False)
    target(*arguments)


def end_all(children: Iterable[Child]) -> None:
    children = list(children)
    for child in children:
        child.dismiss()
    deadline = time.monotonic() + _GRACE_SECONDS
    for child in children:
        child.end(deadline)
