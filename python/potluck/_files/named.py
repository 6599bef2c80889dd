"""The files that code may read unseen: those that its values name, and those that are open."""

import contextlib
import fcntl
import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from potluck._objects import data
from potluck._objects.traversal import Parts, Visitor

NOT_DATA = (b"/proc/", b"/sys/", b"/dev/null")
_MAX_PATH = 4096
_TEXTS = (str, bytes)
_MAX_OBJECT_PARTS = 1000
# A cache may lie inside a folder of data, and its own files change all the time.
_CACHE_FOLDER = re.compile(rb"/v\d+-%d(/|$)" % os.geteuid())


def as_path(value: Any) -> bytes | None:
    if isinstance(value, _TEXTS) and len(value) >= _MAX_PATH:
        return None
    try:
        path = os.fsencode(value)
    except (TypeError, ValueError):
        return None
    return None if b"\0" in path else path


def paths_in(values: Iterable[Any]) -> list[tuple[bytes, bool]]:
    """Each text that could name a file, and whether it looks like a path even if it names none."""
    # Most calls have only an index for an argument.
    if not (values := [it for it in values if it is not None and type(it) is not int]):
        return []
    visitor = _Paths()
    visitor.visit(*values)
    return visitor.found


class _Paths(Visitor):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[bytes, bool]] = []
        self._room = _MAX_OBJECT_PARTS
        self._objects = 0
        """How many objects, other than containers, the traversal is inside of."""

    def enter(self, label: str, value: Any) -> Parts | None:
        if isinstance(value, int | float) or not self.is_new(value):
            return None
        if isinstance(value, str | bytes | os.PathLike):
            if path := as_path(value):
                has_form = b" " not in path and (b"/" in path or b"." in path.strip(b"."))
                is_path = has_form or path.startswith(b"/") or not isinstance(value, _TEXTS)
                self.found.append((path, is_path))
        elif issubclass(type(value), data.CONTAINERS):
            return self._while_in_room(data.items(value)) if self._objects else data.items(value)
        elif isinstance(value, np.ndarray):
            has_texts = value.dtype.kind in "OSUT" and not isinstance(value, np.memmap)
            return iter([("", value.tolist())]) if has_texts else None
        elif type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
            return iter([("", value.to_numpy())])
        elif not callable(value):
            return self._attributes(value)
        return None

    def _attributes(self, value: object) -> Parts:
        self._objects += 1
        yield from self._while_in_room(data.labelled(data.attributes(value)))
        self._objects -= 1

    def _while_in_room(self, parts: Parts) -> Parts:
        """An object may hold a whole dataset, so only the first parts in objects are looked at."""
        for part in itertools.takewhile(lambda _: self._room > 0, parts):
            self._room -= 1
            yield part


def files_under(paths: Iterable[bytes], walked: list[bytes] | None = None) -> Iterator[bytes]:
    """Those of the paths that are files, and every file in those that are folders. `walked` gets
    each folder that is looked into."""
    seen = set()
    for top in sorted(paths):
        if os.path.isfile(top):
            yield top
        for folder, folders, names in os.walk(top, followlinks=True):
            real = os.path.realpath(folder)
            if real in seen or _CACHE_FOLDER.search(real):
                folders.clear()
                continue
            seen.add(real)
            if walked is not None:
                walked.append(folder)
            folders.sort()
            yield from (os.path.join(folder, name) for name in sorted(names))


def open_files(*access_modes: int) -> Iterator[bytes]:
    """The files that this process holds open in one of these modes, such as those it has mapped."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        # One of the descriptors was the listing's own, and is closed by now.
        with contextlib.suppress(OSError):
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            path, status = os.readlink(b"/proc/self/fd/%d" % descriptor), os.fstat(descriptor)
            is_data = not (path.startswith(NOT_DATA) or _CACHE_FOLDER.search(path))
            if (
                mode in access_modes
                and is_data
                and stat.S_ISREG(status.st_mode)
                and status.st_nlink
            ):
                yield path
