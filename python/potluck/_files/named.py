"""The files that code may read unseen: those that its values name, and those that are open."""

import contextlib
import fcntl
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

NOT_DATA = (b"/proc/", b"/sys/", b"/dev/null")
_MAX_PATH = 4096
_TEXTS = (str, bytes)
# An object is searched for paths this far.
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


def suffix_of(path: bytes) -> bytes:
    _, dot, suffix = path.rpartition(b".")
    return b"" if b"/" in suffix or not dot else suffix


def paths_in(values: Iterable[Any]) -> Iterator[tuple[bytes, bool]]:
    """Each text that could name a file, and whether it looks like a path even if it names none."""
    pending: list[tuple[Any, bool]] = [(value, False) for value in values]
    # This holds the objects too, so that the address of a temporary one is not reused.
    seen: dict[int, Any] = {}
    room = _MAX_OBJECT_PARTS
    while pending:
        value, is_in_object = pending.pop()
        room -= is_in_object
        if isinstance(value, int | float) or id(value) in seen or (is_in_object and room < 0):
            continue
        seen[id(value)] = value
        if isinstance(value, str | bytes | os.PathLike):
            if path := as_path(value):
                is_text = isinstance(value, str | bytes)
                has_form = b" " not in path and (b"/" in path or b"." in path.strip(b"."))
                yield path, not is_text or has_form or path.startswith(b"/")
        elif isinstance(value, dict):
            pending += [(item, is_in_object) for item in (*value, *value.values())]
        elif isinstance(value, tuple | list | set | frozenset):
            pending += [(item, is_in_object) for item in value]
        elif isinstance(value, np.ndarray) and not isinstance(value, np.memmap):
            if value.dtype.kind in "OSUT":
                pending.append((value.tolist(), is_in_object))
        elif type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
            pending.append((value.to_numpy(), is_in_object))
        elif not callable(value):
            pending += [(item, True) for item in _attributes(value)]


def _attributes(value: object) -> list[Any]:
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
    held = [getattr(value, name, None) for name in slots if not name.startswith("__")]
    return [*held, *getattr(value, "__dict__", {}).values()]


def named_paths(values: Iterable[Any]) -> set[bytes]:
    """The files and folders that texts name. The start of a name, such as "data/train_", and a
    pattern, such as "data/{}.png", stand for their folder."""
    found = set()
    for path in {path for path, _ in paths_in(values)}:
        if b"/" in path and not os.path.exists(path):
            path = os.path.dirname(re.split(rb"[{%*]", path)[0])
        # Code splits and joins names at "/" and ".", and does not mean those folders.
        if path.strip(b"./") and not path.startswith(NOT_DATA) and os.path.exists(path):
            found.add(path)
    return found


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
