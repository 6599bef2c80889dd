"""A trainer's handle on one of its child processes."""

import errno
import multiprocessing.process
import signal
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

from potluck._workers.failure import Failure
from potluck.errors import Internal

# Long enough for an idle worker to flush its files and exit.
_GRACE_SECONDS = 0.5


class Child:
    """Runs `target(pipe, *arguments)`, by `multiprocessing`, as torch starts its workers."""

    def __init__(self, context: Any, target: Callable[..., None], *arguments: Any) -> None:
        try:
            self.pipe, far = context.Pipe()
            with far:
                process = context.Process(target=target, args=(far, *arguments), daemon=True)
                process.start()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN):
                raise
            raise Internal(
                f"Potluck could not start a worker: {error}. Lower num_workers, or raise the "
                "limit on descriptors (`ulimit -n`), processes (`ulimit -u`) or memory"
            ) from error
        # Or a process that the trainer forks would, as it exits, terminate the trainer's workers.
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


def end_all(children: Iterable[Child]) -> None:
    children = list(children)
    for child in children:
        child.dismiss()
    deadline = time.monotonic() + _GRACE_SECONDS
    for child in children:
        child.end(deadline)
