"""A cached function as one fingerprint found it: its code, its data and the files that it holds."""

import marshal
import os
import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from potluck._cache import held_files
from potluck._files import FileTracker
from potluck._fingerprint import Fingerprint, StateWatch, first_difference
from potluck._native import FileStamp, digest_bytes
from potluck._objects.search import aliases_in
from potluck._objects.trace import Trace
from potluck._random import draws
from potluck._support import interception
from potluck._support.loaded import is_instance

# Each call looks at this many of the files, and at one row of this many of the tables.
MAX_WATCHED_FILES = 16
_MAX_TABLES = 8
_MIN_TABLE_ROWS = 256
_MAX_ROW_BYTES = 4096
# A watch of all the data is several times quicker than a fingerprint, but slow to make. So it is
# made at this check, and only for up to about four million items or 128 MiB of arrays.
_CHECK_THAT_MAKES_WATCH = 3
_MAX_FULL_WATCH_COST = 1 << 22


class Settings:
    def __init__(
        self, found: Fingerprint, trace: Trace, unseen_reads: Collection[bytes] | None
    ) -> None:
        """`unseen_reads` is None unless compiled code is known to read files for the function.
        It then has the files that the function writes."""
        self.fingerprint, self.generators = found, trace.generators
        self.files = FileTracker(trace)
        self.expects_unseen_reads = unseen_reads is not None
        self.whole = set(map(id, trace.values)) - {id(config.value) for config in found.configs}
        """The ids of the objects that count in full."""
        self.counted_names: dict[int, set[str]] = {}
        """For the ids of other objects, the entries or attributes that count."""
        counted = ((config.value, name) for config in found.configs for name in config.digested)
        for owner, name in (*trace.lookups, *counted):
            self.counted_names.setdefault(id(owner), set()).add(str(name))
        self.named: list[FileStamp] = []
        """If compiled code reads files unseen, these are all that the function's strings name."""
        self._named_folders: list[FileStamp] = []
        if unseen_reads is not None:
            self.named, self._named_folders = held_files.stamp_named(self.files, unseen_reads)
        held = held_files.stamps_of(trace.files)
        self.stamps = [*held, *self.named]
        states = [(stamp.path, stamp.state) for stamp in self.stamps]
        self.digest = digest_bytes(marshal.dumps((found.digest, states, unseen_reads is None), 2))
        self._watch = StateWatch(trace)
        # Files from all over the list show best that a folder has been swapped for another.
        spread = self.named[:: max(1, len(self.named) // MAX_WATCHED_FILES)]
        self._watched_files = [*held, *spread][:MAX_WATCHED_FILES]
        is_long = len(self.stamps) > MAX_WATCHED_FILES
        self._ancestors = held_files.Ancestors(self.stamps if is_long else [])
        # A file may appear in a named folder at any time.
        has_named = self.named or self._named_folders
        self.watches_all_files = not (is_long or has_named)
        self.is_fully_watched = self._watch.is_complete and self.watches_all_files
        """Whether `may_have_changed` sees every change that the fingerprint would."""
        self._full_watch: StateWatch | None = None
        self._fingerprints = 0
        self._tables = [table for table in map(_as_table, trace.values) if table is not None]
        del self._tables[_MAX_TABLES:]
        sources = draws.SEEDERS.function_ids() | draws.OPENCV.function_ids()
        self.aliases, nameless = aliases_in(trace, sources)
        self.holds_random_source = bool(nameless)
        """Whether a function that seeds or draws lies where it cannot be intercepted."""

    def may_have_changed(self) -> bool:
        return _has_changed(self._watch) or not all(map(FileStamp.is_current, self._watched_files))

    def check_data(self, fingerprint: Callable[[Trace | None], Fingerprint]) -> tuple[bool, int]:
        """Whether all the data is as it was, and how many nanoseconds it takes to tell."""
        began = time.thread_time_ns()
        if watch := self._full_watch:
            if not _has_changed(watch):
                return True, time.thread_time_ns() - began
            # The watch also fires if an object was replaced by an equal one. So the fingerprint
            # decides, and a new watch is made a few checks later.
            self._full_watch, self._fingerprints = None, 0
        self._fingerprints += 1
        watch = None
        if self._fingerprints == _CHECK_THAT_MAKES_WATCH:
            fingerprint(trace := Trace())
            watch = StateWatch(trace, _MAX_FULL_WATCH_COST)
        # This comes after the watch is made, since another thread may make a change meanwhile.
        began = time.thread_time_ns()
        is_same = fingerprint(None) == self.fingerprint
        if is_same and watch and watch.is_complete:
            self._full_watch = watch
        return is_same, time.thread_time_ns() - began

    def has_same_folders(self) -> bool:
        """False if a file or a folder may have been swapped and put back. That shows only in the
        times of the folders, which are not a part of the digest."""
        is_same = all(map(FileStamp.is_current, self._named_folders))
        return is_same and not self._ancestors.may_have_moved()

    def is_like(self, found: Fingerprint, trace: Trace, unseen_reads: object) -> bool:
        """Whether new settings would be no different, which saves making their watch."""
        return (
            found == self.fingerprint
            and unseen_reads is None
            and not self.expects_unseen_reads
            and list(map(id, trace.generators)) == list(map(id, self.generators))
            and _config_ids(found) == _config_ids(self.fingerprint)
            and not self._watch.has_changed()
            and self.has_same_folders()
            and all(map(FileStamp.is_current, self.stamps))
        )

    def has_observed_as_much(self, wider: "Settings") -> bool:
        """`wider` counts more entries of a config. Whether a call that was just made under these
        settings has changed nothing, and would have been observed no differently under those."""

        def observed(it: Settings) -> object:
            names = [name for _, name in (*it.aliases, *it.files.aliases)]
            files = it.files.first_named_files, len(it.stamps), it.files.has_unknown_library
            return list(map(id, it.generators)), names, files

        is_unchanged = self._watch.is_complete and not self.may_have_changed()
        has_no_new_config = _config_ids(wider.fingerprint) <= _config_ids(self.fingerprint)
        return is_unchanged and has_no_new_config and observed(self) == observed(wider)

    def file_changed_while_open(self, before: "Settings") -> str | None:
        """Names a file that changed while the function held it open. Because of buffering, the
        function may then read its old content or its new."""
        kept = {(id(file.holder), file.path) for file in before.files.open_files}
        changed = {(it.path, it.state) for it in self.stamps}
        changed -= {(it.path, it.state) for it in before.stamps}
        paths = {os.fsdecode(path) for path, _ in changed}
        still_open = (it.path for it in self.files.open_files if (id(it.holder), it.path) in kept)
        return next((path for path in still_open if path in paths), None)

    def difference_from(self, before: "Settings") -> str:
        outlines = before.fingerprint.outline, self.fingerprint.outline
        return first_difference(*outlines) or "a file that it holds or names"

    def rows(self, index: object) -> bytes:
        """A call with an index most likely reads that row of each long table. Those rows go into
        its key, so an edit to one shows at once, however large the table is."""
        if type(index) is not int or not self._tables:
            return b""
        return b"".join(_row(table, index) for table in self._tables)


def _has_changed(watch: StateWatch) -> bool:
    # Within a batch, intercepted functions stay replaced, which the watch takes for a change.
    return watch.has_changed() and (not interception.restore_originals() or watch.has_changed())


def _config_ids(found: Fingerprint) -> set[int]:
    return {id(config.value) for config in found.configs}


def _as_table(value: Any) -> Any:
    """A list or an array, if it has many rows and they are small."""
    try:
        if is_instance(value, "torch", "Tensor"):
            value = np.from_dlpack(value.detach())
        is_array = type(value) is np.ndarray and value.ndim and not value.dtype.hasobject
        is_long = (is_array or type(value) is list) and len(value) > _MIN_TABLE_ROWS
    except (BufferError, RuntimeError, TypeError):
        return None
    if is_long and is_array and value.nbytes > _MAX_ROW_BYTES * len(value):
        return None
    return value if is_long and 0 < len(_row(value, 0)) <= _MAX_ROW_BYTES else None


def _row(table: Any, index: int) -> bytes:
    try:
        return marshal.dumps(table[index], 2) if type(table) is list else table[index].tobytes()
    except (IndexError, OverflowError, ValueError, BufferError):
        return b""
