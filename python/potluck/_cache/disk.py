"""One function's use of a cache directory. No fault of the disk leaves this module as an error."""

import contextlib
import enum
import os
import time
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from potluck import _native
from potluck._cache import job
from potluck._cache.job import Counters, Event
from potluck._cache.values import Part
from potluck._fingerprint import first_difference
from potluck._native import CacheEntry, CacheLabel, CacheStore, FileStamp, digest_bytes
from potluck._samples import unwritten
from potluck._support import log

_REOPEN_SECONDS = 30
# Each set of settings has a folder, but a method on very many instances must not make as many.
_MAX_FOLDERS = 16
# The kernel keeps a file's locks in a list, so only this many entries keep theirs while they wait.
_MAX_HELD_CLAIMS = 256
HUGE_BYTES = 32 << 20
"""An entry of this size is checked and published at once, and is never computed twice."""
_ORIGIN = "where it is defined"
_NO_COUNTS = 0, 0, 0


class Options(NamedTuple):
    directory: str
    """Empty for the default, until the function is first used. A script may set the variable for it
    after importing the module that has the function."""
    limit: int | None
    version: str | None
    is_read_only: bool = False
    """Whether the caller never writes to a result's arrays, which then need no mapping each."""


class Note(enum.Enum):
    """What a job has found out about a function with some fingerprint, and tells all later jobs."""

    UNSEEN_READS = b"files"
    """Compiled code reads files for it. The note lists the files that the function writes."""
    CONFIG_READS = b"config"
    """It reads entries of a config that this fingerprint leaves out. The note lists them."""


class Written:
    """An entry that nobody finds yet. Its key stays claimed until it is published or dropped."""

    def __init__(
        self, disk: "Disk", key: bytes, entry: _native.UnpublishedEntry, nanoseconds: int, size: int
    ) -> None:
        self._disk, self.key, self._entry = disk, key, entry
        self.nanoseconds, self.is_huge = nanoseconds, size >= HUGE_BYTES
        self.is_pending = True

    def hold_claim(self, others_waiting: int) -> None:
        self._disk.release(self.key, is_pending=others_waiting < _MAX_HELD_CLAIMS)

    def publish(self) -> None:
        try:
            self._entry.publish()
        except OSError as error:
            self._disk.warn(error)
        self.drop()

    def drop(self) -> None:
        self.is_pending = False
        self._disk.release(self.key)


class Disk:
    """A key is the digest of the function's settings, followed by that of the call's arguments.

    The store keeps each set of settings in a folder of its own. Entries that get no such folder lie
    in one that is common to the function. A forked child makes its own `Disk`.
    """

    def __init__(self, names: tuple[str, str], options: Options, counters: Counters) -> None:
        self._name, self._options, self._counters = names[0], options, counters
        self._origin = digest_bytes(names[1].encode(errors="replace")).hex()
        # The store knows one function under different settings by the start of a folder's digest.
        self._common_folder = digest_bytes(self._name.encode(errors="replace"))
        self._explained: set[bytes] = set()
        self._labels: dict[bytes, CacheLabel] = {}
        self._notes: dict[bytes, list[bytes]] = {}
        self._store: CacheStore | None = None
        self._next_opening = 0.0
        self._unwritten_counts = _NO_COUNTS
        self.is_admitting = True
        self.compute_nanoseconds = 0
        """How long the call took whose entry was last found or stored."""

    def get(self, key: bytes) -> CacheEntry | None:
        entry = self._find(key) or (self._find(key) if self._reopen() else None)
        if entry:
            self.compute_nanoseconds = entry.compute_time
        return entry

    def put(
        self,
        key: bytes,
        outline: dict[str, str] | None,
        nanoseconds: int,
        files: list[FileStamp],
        parts: list[Part],
    ) -> Written | None:
        """Without `outline`, the entry goes to the function's common folder."""
        if (store := self._store) is None:
            self.is_admitting = False
            return None
        self.compute_nanoseconds, settings = nanoseconds, key[:16]
        if outline and settings not in self._labels and len(self._labels) < _MAX_FOLDERS:
            self._labels[settings] = CacheLabel(
                self._name, [*outline.items(), (_ORIGIN, self._origin)]
            )
        if label := self._labels.get(settings):
            stored_key = self._own(key)
        else:
            stored_key, label = self._common(key), CacheLabel(self._name, [])
        try:
            entry = store.put(stored_key, label, nanoseconds, files, parts)
        except OSError as error:
            self.is_admitting = False
            self.warn(error)
            return None
        self.is_admitting = entry is not None
        if entry:
            return Written(self, key, entry, nanoseconds, sum(map(len, parts)))
        if not store.is_deleted() and self._counters.is_first(Event.FULL):
            log.say(
                f"the cache in {self._options.directory!r} is at its limit, so some results of "
                f"{self._name} are computed each time. To keep them all, raise limit=, or the size "
                "of cache= or `potluck run --cache`"
            )
        return None

    def claim(self, key: bytes) -> int | None:
        """Says that this process computes `key`. If another already does, returns its id."""
        return self._store.claim(self._own(key)) if self._store else None

    def release(self, key: bytes, is_pending: bool = False) -> None:
        if self._store:
            self._store.release(self._own(key), is_pending)

    def get_note(self, kind: Note, fingerprint: bytes) -> list[bytes] | None:
        if (key := kind.value + fingerprint) not in self._notes:
            self._reopen()
            if not (note := self._store and self._store.get(self._common(key), False)):
                return None
            self._notes[key] = note.parts[0].tobytes().split(b"\0")
        return self._notes[key]

    def put_note(self, kind: Note, fingerprint: bytes, words: Collection[bytes]) -> None:
        self._notes[key := kind.value + fingerprint] = list(words)
        note = [np.frombuffer(b"\0".join(words), np.uint8)]
        label = CacheLabel(self._name, [])
        with contextlib.suppress(OSError):
            entry = self._store and self._store.put(self._common(key), label, 0, [], note)
            if entry:
                entry.publish()

    def explain_miss(self, key: bytes, outline: dict[str, str]) -> None:
        """Says how the settings differ, if the function has entries only under others."""
        if key[:16] in self._explained or len(self._explained) >= _MAX_FOLDERS or not self._store:
            return
        self._explained.add(key[:16])
        # Two lambdas have one name, and yet are not one function.
        if self._name == "<lambda>":
            return
        others = map(dict, self._store.other_settings(self._own(key)))
        theirs = next((it for it in others if it.get(_ORIGIN) == self._origin), None)
        if theirs and self._counters.is_first(Event.OTHER_SETTINGS):
            difference = first_difference(outline, theirs) or "a file that it holds has changed"
            log.say(f"{self._name} has cached results only under other settings ({difference})")

    def clear(self, key: bytes) -> None:
        """Deletes every entry that may have the key's settings."""
        if self._store:
            with contextlib.suppress(OSError):
                self._store.clear(self._own(key))
                self._store.clear(self._common(key))

    def count(self, hits: int, misses: int, saved_nanoseconds: int) -> None:
        """Adds to the directory's counters, which `potluck top` shows, once for a whole batch."""
        earlier = self._unwritten_counts
        self._unwritten_counts = (
            earlier[0] + hits,
            earlier[1] + misses,
            earlier[2] + saved_nanoseconds,
        )
        if batch := unwritten.thread.accepted:
            batch.call_at_end(self._write_counts)
        else:
            self._write_counts()

    def _write_counts(self) -> None:
        counts, self._unwritten_counts = self._unwritten_counts, _NO_COUNTS
        if self._store:
            self._store.count(*counts)

    def size_and_limit(self) -> tuple[int, int]:
        self._reopen()
        if self._store:
            with contextlib.suppress(OSError):
                return self._store.size()
        return 0, self._options.limit or 0

    def warn(self, error: OSError) -> None:
        if self._store and self._store.is_deleted():
            return
        cause = os.strerror(error.errno) if error.errno else str(error)
        self._counters.warn_once(
            Event.DISK_FAULT,
            f"the cache in {self._options.directory!r} cannot be written: {cause}. "
            f"Results of {self._name} are computed as usual",
        )

    def _own(self, key: bytes) -> bytes:
        return self._common_folder[:4] + key[:12] + digest_bytes(key)

    def _common(self, key: bytes) -> bytes:
        return self._common_folder + digest_bytes(key)

    def _find(self, key: bytes) -> CacheEntry | None:
        store, mode = self._store, self._options.is_read_only
        return store and (store.get(self._own(key), mode) or store.get(self._common(key), mode))

    def _reopen(self) -> bool:
        """Open the directory, unless it is open and still there. Returns whether it did."""
        if (self._store and not self._store.is_deleted()) or time.monotonic() < self._next_opening:
            return False
        directory, limit = self._options.directory, self._options.limit
        store, self._store = job.process.stores.get((directory, limit)), None
        try:
            if not store or store.is_deleted():
                store = job.process.stores[directory, limit] = CacheStore(directory, limit)
        except OSError as error:
            self._next_opening = time.monotonic() + _REOPEN_SECONDS
            self.warn(error)
            return False
        self._store = store
        # A disk that cannot be written is reported when there is something to write.
        with contextlib.suppress(OSError):
            if limit and (freed := store.shrink_to_limit()):
                log.say(
                    f"evicted {freed:,} bytes from {directory!r} to meet the limit of "
                    f"{self._name}. A limit holds for the whole directory"
                )
        return True
