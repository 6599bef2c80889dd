"""Puts a server in the background. Servers load it by its path, before any slow import."""

import os


def detach(output_path: str | None = None) -> None:
    """Ends this process, which tells its starter that all is well, and continues in a child."""
    output = os.open(output_path or os.devnull, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.setsid()
    if os.fork():
        os._exit(0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
