"""Puts a server in the background. Servers load it by its path, before any slow import."""

import contextlib
import os


def detach(output_path: str | None = None, *, keeps_stderr: bool = False) -> None:
    """Continues in a child. This process exits, which tells its starter that the server is up.

    With `keeps_stderr`, the starter can still read standard error to find the cause of a crash.
    """
    output = os.open(output_path or os.devnull, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.setsid()
    if os.fork():
        os._exit(0)
    os.dup2(output, 1)
    if not keeps_stderr:
        os.dup2(output, 2)
    # Some builds of Python close a range number by number, and a container's limit may be 2**30.
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2:
            with contextlib.suppress(OSError):
                os.close(descriptor)
