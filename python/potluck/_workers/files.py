"""Notes the files that a shared worker reads, and tells whether noted files have changed since.

The hub keeps the notes, and has a job's own worker check them when that job begins a pass.
"""

import collections
import contextlib
import functools
import itertools
import json
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from potluck import _files
from potluck._native import FileStamp, stamp_file
from potluck._objects.search import search

# A worker may keep any file that it has read in memory. That is assumed of the first 256 files with
# each suffix, and of all with a suffix that the probe saw read only once. Checking every file would
# take as long as an epoch on a network file system.
_KEPT_PER_SUFFIX = 256
_MAX_NAMED_FILES = 4096


class FileNotes:
    def __init__(self, dataset: object, kept_suffixes: Collection[bytes]) -> None:
        self._tracker = tracker = _files.FileTracker(search(dataset))
        named = tracker.named_paths() if tracker.has_unknown_library else ()
        files = itertools.islice(_files.files_under(named), _MAX_NAMED_FILES)
        self._named = list(map(stamp_file, files))
        self._kept_suffixes = kept_suffixes
        self._kept: dict[bytes, set[bytes]] = collections.defaultdict(set)
        self._stamps: list[FileStamp | None] = []
        self._since = time.time_ns()
        self._has_listed_descriptors = False

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        reads = _files.Reads()
        self._since = self._since if self._stamps else time.time_ns()
        try:
            with self._tracker.noting(reads):
                yield
        finally:
            self._stamps += reads.stamps() if reads.is_reliable else [*reads.stamps(), None]
            if self._named and (output := set(map(os.path.realpath, reads.written))):
                self._named = [
                    it for it in self._named if not it or os.path.realpath(it.path) not in output
                ]

    def take(self) -> tuple[bytes, bytes]:
        """Since the last call: the files that only rows depend on, and the newly kept ones."""
        if not self._has_listed_descriptors:
            self._has_listed_descriptors = True
            self._stamps += map(stamp_file, _files.open_files(os.O_RDONLY))
        of_rows: list[FileStamp | None] = []
        kept, self._named = self._named, []
        for stamp in self._stamps:
            suffix = _files.suffix_of(stamp.path) if stamp else b""
            known = self._kept[suffix]
            if stamp and stamp.path in known:
                continue
            if stamp and (len(known) < _KEPT_PER_SUFFIX or suffix in self._kept_suffixes):
                known.add(stamp.path)
                kept.append(stamp)
            else:
                of_rows.append(stamp)
        self._stamps = []
        return _pack(of_rows, self._since), _pack(kept, self._since)


def _pack(stamps: Collection[FileStamp | None], since: int) -> bytes:
    files = [it and (os.path.abspath(os.fsdecode(it.path)), it.kind, it.state) for it in stamps]
    return json.dumps([_file_system_view(), since, files]).encode() if files else b""


def first_change(notes: list[bytes]) -> str | None:
    """Names a noted file that is no longer as it was."""
    checked = set()
    for view, since, files in map(json.loads, notes):
        for entry in files:
            if entry is None:
                return "a file was being written while the feed read it"
            path, kind, state = entry[0], entry[1], tuple(entry[2])
            if (path, kind, state) in checked:
                continue
            checked.add((path, kind, state))
            now = stamp_file(os.fsencode(path), kind == "listed folder")
            if not now:
                return f"{path!r} is being written"
            if view == _file_system_view():
                has_changed = (now.kind, now.state) != (kind, state)
            else:
                # Another host or container may have its own copy of a file, with another inode.
                has_changed = now.state[-1] > since
            if has_changed:
                return f"{path!r} has changed since the feed read it"
    return None


@functools.cache
def _file_system_view() -> str:
    """Equal for two processes if a path names the same file in both."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/mnt')}"
