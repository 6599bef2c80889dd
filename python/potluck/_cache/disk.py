"""One process's use of a cache directory. No fault of the disk leaves this module as an error."""

import contextlib
import os
import time
from typing import NamedTuple

from potluck import _log, _native
from potluck._cache.job import Counters, Event
from potluck._cache.values import Part

# A call that another process is computing is waited for three times as long as one takes, or at
# least this long. After that it is computed here too.
_MIN_PATIENCE_NS = 50_000_000
_MIN_PAUSE_NS = 100_000
_REOPEN_SECONDS = 30


class Options(NamedTuple):
    directory: str
    limit: int | None
    version: str | None


class Disk:
    """A forked child must make its own."""

    def __init__(self, name: str, options: Options, counters: Counters) -> None:
        self._name, self._options, self._counters = name, options, counters
        self._store: _native.CacheStore | None = None
        self._next_opening = 0.0
        self._is_admitting = True
        self._compute_ns = 0

    def get(self, key: bytes) -> _native.CacheEntry | None:
        entry = self._store and self._store.get(key)
        if entry is None and self._reopen():
            entry = self._store and self._store.get(key)
        if entry is not None:
            self._compute_ns = entry.compute_time
        return entry

    def claim(self, key: bytes) -> bool:
        """Say that this process computes `key`, after a short wait if another already does.

        Jobs with one seed ask for the same sample at the same moment, and one should make it.
        """
        # Waiting for another process is of no use while the cache takes nothing in.
        if self._store is None or not self._is_admitting:
            return False
        began = time.monotonic_ns()
        while not self._store.claim(key):
            waited = time.monotonic_ns() - began
            if waited > max(_MIN_PATIENCE_NS, 3 * self._compute_ns):
                return False
            time.sleep(max(waited // 4, self._compute_ns // 4, _MIN_PAUSE_NS) / 1e9)
        return True

    def release(self, key: bytes) -> None:
        if self._store:
            self._store.release(key)

    def put(
        self, key: bytes, nanoseconds: int, files: list[_native.FileStamp], parts: list[Part]
    ) -> None:
        if (store := self._store) is None:
            return
        self._compute_ns = nanoseconds
        try:
            self._is_admitting = store.put(key, self._name, nanoseconds, files, parts)
        except OSError as error:
            self._is_admitting = False
            if not store.is_deleted():
                self._warn(error)
            return
        if (
            not self._is_admitting
            and not store.is_deleted()
            and self._counters.is_first(Event.FULL)
        ):
            _log.say(
                f"the cache in {self._options.directory!r} is at its limit, so some results of "
                f"{self._name} are computed each time. Raise limit= to keep them all"
            )

    def remove(self, key: bytes) -> None:
        if self._store:
            self._store.remove(key)

    def clear(self, key: bytes) -> None:
        """Delete every entry of the key's function."""
        if self._store:
            with contextlib.suppress(OSError):
                self._store.clear(key)

    def count(self, hits: int, misses: int, saved_nanoseconds: int) -> None:
        """Add to the directory's counters, which `potluck top` shows."""
        if self._store:
            self._store.count(hits, misses, saved_nanoseconds)

    def size_and_limit(self) -> tuple[int, int]:
        self._reopen()
        if self._store:
            with contextlib.suppress(OSError):
                return self._store.size()
        return 0, self._options.limit or 0

    def _reopen(self) -> bool:
        """Open the directory, unless it is open and still there. Returns whether it did."""
        if (self._store and not self._store.is_deleted()) or time.monotonic() < self._next_opening:
            return False
        directory, limit, _ = self._options
        try:
            self._store = store = _native.CacheStore(directory, limit)
        except OSError as error:
            self._store, self._next_opening = None, time.monotonic() + _REOPEN_SECONDS
            self._warn(error)
            return False
        # A disk that cannot be written is reported when there is something to write.
        with contextlib.suppress(OSError):
            if limit and (freed := store.shrink_to_limit()):
                _log.say(
                    f"evicted {freed:,} bytes from {directory!r} to meet the limit of "
                    f"{self._name}. A limit holds for the whole directory"
                )
        return True

    def _warn(self, error: OSError) -> None:
        cause = os.strerror(error.errno) if error.errno else str(error)
        self._counters.warn_once(
            Event.DISK_FAULT,
            f"the cache in {self._options.directory!r} cannot be written: {cause}. "
            f"Results of {self._name} are computed as usual",
        )
