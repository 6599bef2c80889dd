"""The files that are a part of a function's settings, because any of its calls may read them."""

import contextlib
import itertools
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from potluck import _files
from potluck._cache.job import Uncacheable
from potluck._native import FileStamp, stamp_file
from potluck._objects.traversal import HeldFile

# Stamping more would take seconds in every worker and epoch.
MAX_NAMED_FILES = 500_000


def stamps_of(files: list[HeldFile]) -> list[FileStamp]:
    """The states of the files that some objects hold open or mapped."""
    stamps = stamp_all(dict.fromkeys(os.fsencode(file.path) for file in files))
    # A write through a mapping updates the file's time only if the page was clean. Syncing makes
    # all pages clean, so that the next write shows.
    for path in {file.path for file in files if file.is_mapped}:
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            os.fdatasync(file.fileno())
    return stamps


def stamp_named(
    tracker: _files.FileTracker, written: Collection[bytes]
) -> tuple[list[FileStamp], list[FileStamp]]:
    """The states of all files that compiled code may have been told to read, and of their folders.

    `written` has the real paths of the function's own output.
    """
    names = {os.path.basename(path) for path in written}
    folders: list[bytes] = []
    files = stamp_all(
        path
        for path in files_under(tracker.named_paths(), folders)
        if os.path.basename(path) not in names or os.path.realpath(path) not in written
    )
    outputs = {parent for path in written for parent in Path(os.fsdecode(path)).parents}
    inputs = (it for it in folders if Path(os.fsdecode(it)).resolve() not in outputs)
    return files, stamp_all(inputs, is_listed=True)


class Ancestors:
    """The folders and links that lead to some files. A file's own stamp does not show that one of
    them was swapped for another and back."""

    def __init__(self, stamps: list[FileStamp]) -> None:
        paths = [stamp.path for stamp in stamps]
        nearest = {*map(os.path.dirname, paths), *filter(os.path.islink, paths)}
        self._times: dict[bytes, int | None] = {}
        for path in {*map(os.path.abspath, nearest), *map(os.path.realpath, nearest)}:
            while path not in self._times:
                self._times[path], path = _time_of_change(path), os.path.dirname(path)

    def may_have_moved(self) -> bool:
        """A rename changes the times of both the entry and its folder. A new file, such as a
        checkpoint, changes only the folder's, and so is not taken for a move."""
        changed = {path for path, then in self._times.items() if _time_of_change(path) != then}
        return any(path != b"/" and os.path.dirname(path) in changed for path in changed)


def _time_of_change(path: bytes) -> int | None:
    try:
        return os.lstat(path).st_ctime_ns
    except OSError:
        return None


def files_under(paths: Iterable[bytes], walked: list[bytes] | None = None) -> list[bytes]:
    files = list(itertools.islice(_files.files_under(paths, walked), MAX_NAMED_FILES + 1))
    if len(files) > MAX_NAMED_FILES:
        raise Uncacheable(
            f"it may read any of over {MAX_NAMED_FILES:,} files unseen. Cache a function that "
            "takes one file's path as an argument, and holds no path of a folder"
        )
    return files


def stamp_all(paths: Iterable[bytes], is_listed: bool = False) -> list[FileStamp]:
    stamps = []
    for path in paths:
        if (stamp := stamp_file(path, is_listed)) is None:
            raise Uncacheable(f"{os.fsdecode(path)!r} has only just been written")
        stamps.append(stamp)
    return stamps
