"""What hosts need to find each other. The parsers take the strings that torchrun takes."""

import functools
import numbers
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from potluck import _native
from potluck.batching._options import nanoseconds
from potluck.errors import InvalidArgument

__all__ = ["PeriodicTimer", "delay", "is_this_host", "parse_config", "parse_endpoint", "parse_port"]


def parse_config(text: str | None) -> dict[str, str]:
    """Reads `key=value,key=value`. Both sides are trimmed, and the last duplicate wins."""
    return _native.parse_config(text or "")


def parse_port(text: str | None) -> int | None:
    """The number that one to five ASCII digits spell, and `None` for anything else."""
    return _native.parse_port(text or "")


def parse_endpoint(text: str | None, default_port: int) -> tuple[str, int]:
    """Splits `host[:port]`. No text means `localhost`. An IPv6 host loses its brackets."""
    if not isinstance(default_port, numbers.Integral) or not 0 <= default_port <= 65535:
        raise InvalidArgument(f"default_port must be from 0 to 65535, not {default_port!r}")
    return _native.parse_endpoint(text or "", default_port)


def is_this_host(host: str, lookup: Callable[[str], Iterable[str]] | None = None) -> bool:
    """Whether `host` is a name or an address of this machine, or resolves to one.

    `lookup(name)` replaces DNS. It gives addresses, and for an unknown name none or an `OSError`.
    """
    return _native.is_this_host(host, functools.partial(_addresses, lookup) if lookup else None)


def _addresses(lookup: Callable[[str], Iterable[str]], name: str) -> list[str]:
    try:
        return list(lookup(name))
    except OSError:
        return []


def delay(seconds: float | tuple[float, float]) -> None:
    """Sleeps for at least `seconds`, or for a time drawn uniformly from `(low, high)`."""
    low, high = seconds if isinstance(seconds, tuple | list) else (seconds, seconds)
    time.sleep(_native.jitter(nanoseconds("a delay", low), nanoseconds("a delay", high)) / 1e9)


class PeriodicTimer:
    """Calls `function(*args, **kwargs)` on a daemon thread, with one interval before each call.

    An exception from the function ends the thread. Dropping the timer cancels it.
    """

    def __init__(
        self,
        interval: float | timedelta,
        function: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        seconds = interval.total_seconds() if isinstance(interval, timedelta) else interval
        ticker = _native.TickerCore(nanoseconds("interval", seconds))
        call = functools.partial(function, *args, **kwargs)
        # The thread must not refer to the timer, or that could never be dropped.
        self._thread = threading.Thread(
            target=_call_each_interval, args=(ticker, call), name="PeriodicTimer", daemon=True
        )
        self._stop = functools.partial(_stop, ticker, self._thread, os.getpid())
        weakref.finalize(self, self._stop).atexit = False

    @property
    def name(self) -> str:
        """The name of the thread."""
        return self._thread.name

    def set_name(self, name: str) -> None:
        """Names the thread. It works only before `start`."""
        self._refuse_if_started()
        self._thread.name = name

    def start(self) -> None:
        """Starts the thread. It works once."""
        self._refuse_if_started()
        self._thread.start()

    def cancel(self) -> None:
        """Ends the thread and waits for it. Called by the function itself, it does not wait."""
        self._stop()

    def _refuse_if_started(self) -> None:
        if self._thread.ident is not None:
            raise RuntimeError("the timer has already started")


def _call_each_interval(ticker: _native.TickerCore, call: Callable[[], Any]) -> None:
    while ticker.wait():
        call()


def _stop(ticker: _native.TickerCore, thread: threading.Thread, pid: int) -> None:
    # A forked child has no such thread, and may have inherited its lock held.
    if os.getpid() == pid:
        ticker.cancel()
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join()
