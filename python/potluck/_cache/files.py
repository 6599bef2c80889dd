"""Finds the files that a call reads, through Python's audit events."""

import functools
import os
import re
import sys
import threading
from collections.abc import Iterable
from typing import Any

from potluck._cache.arguments import possible_paths
from potluck._native import FileStamp, stamp_file

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_NOT_DATA = (b"/proc/", b"/sys/")
# The fingerprint covers code, and the folders that an import searches change all the time.
_CODE_READERS = re.compile(
    r"importlib\.(_bootstrap|metadata).*|_frozen_importlib.*|zipimport|tokenize"
    r"|potluck\._fingerprint.*"
)

_active: list["Reads"] = []
os.register_at_fork(after_in_child=_active.clear)


class Reads:
    """Notes the files that the arguments name, and those that are read inside the `with` block."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.is_reliable = True
        """False if a file is so new that a change to it might not show."""
        self._named: dict[bytes, FileStamp] = {}
        self._opened: dict[bytes, FileStamp] = {}
        self._written: set[bytes] = set()
        self._thread = threading.get_ident()
        for path, looks_like_one in possible_paths(arguments):
            stamp = self._stamp(path)
            if stamp and (stamp.exists or looks_like_one):
                self._named[path] = stamp

    def __enter__(self) -> "Reads":
        _install_hook()
        _active.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self in _active:
            _active.remove(self)

    def stamps(self) -> list[FileStamp]:
        named = [stamp for path, stamp in self._named.items() if path not in self._written]
        return [*named, *self.unnamed()]

    def unnamed(self) -> list[FileStamp]:
        """The files that were read although no argument names them."""
        return [stamp for path, stamp in list(self._opened.items()) if path not in self._named]

    def _stamp(self, path: bytes) -> FileStamp | None:
        if path.startswith(_NOT_DATA):
            return None
        stamp = stamp_file(path)
        self.is_reliable &= stamp is not None
        return stamp

    def _note(self, path: bytes, flags: int) -> None:
        if path in self._opened or path in self._written:
            return
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            # The call's own output, such as a log or a temporary file, is no input.
            self._written.add(path)
        elif stamp := self._named.get(path) or self._stamp(path):
            self._opened[path] = stamp


def note_inner_call(stamps: Iterable[FileStamp]) -> None:
    """A cached function that calls another depends on that one's files, even when it hits."""
    for reads in _listeners():
        for stamp in stamps:
            reads._opened.setdefault(stamp.path, stamp)


def is_noting() -> bool:
    return bool(_active)


def _listeners() -> list[Reads]:
    """A thread that is in no cached call may be working for any of them, as in a thread pool."""
    thread, active = threading.get_ident(), list(_active)
    return [reads for reads in active if reads._thread == thread] or active


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, details: tuple[Any, ...]) -> None:
    if not _active or event not in _EVENTS:
        return
    try:
        path = os.fsencode("." if details[0] is None else details[0])
        caller = str(sys._getframe(1).f_globals.get("__name__"))
    except (TypeError, ValueError):  # A descriptor, or something that the call itself will refuse.
        return
    if not _CODE_READERS.fullmatch(caller):
        for reads in _listeners():
            reads._note(path, details[2] if event == "open" else os.O_RDONLY)
