"""Finds the files that a call reads, through Python's audit events."""

import contextlib
import fcntl
import functools
import os
import re
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from potluck._native import FileStamp, stamp_file

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_NOT_DATA = (b"/proc/", b"/sys/")
# The fingerprint covers code, and the folders that an import searches change all the time.
_CODE_READERS = re.compile(
    r"importlib\.(_bootstrap|metadata).*|_frozen_importlib.*|zipimport|tokenize"
    r"|potluck\._fingerprint.*"
)

# These functions open the file that their first argument names in compiled code, without an event.
_COMPILED_READERS = (
    ("cv2", "imread"),
    ("h5py._hl.files", "make_fid"),
    ("torchvision.io", "read_file"),
    ("torchvision.io.image", "read_file"),
)

_active: list["Reads"] = []
os.register_at_fork(after_in_child=_active.clear)


class Reads:
    """Notes the files that are read inside the `with` block."""

    def __init__(self, named: Iterable[tuple[bytes, bool]] = ()) -> None:
        """`named` has possible paths, each with whether it counts even if it names no file."""
        self.is_reliable = True
        """False if a file is so new that a change to it might not show."""
        self._named: dict[bytes, FileStamp] = {}
        self._opened: dict[bytes, FileStamp] = {}
        self._written: set[bytes] = set()
        self._thread = threading.get_ident()
        for path, looks_like_one in named:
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


@functools.cache
def watch_compiled_readers() -> None:
    """This replaces some functions for as long as the process lives, so it is for workers."""

    def watched(read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read)
        def call(*args: Any, **kwargs: Any) -> Any:
            if args:
                _on_event("open", (args[0], None, os.O_RDONLY))
            return read(*args, **kwargs)

        return call

    for module_name, name in _COMPILED_READERS:
        if read := getattr(module := sys.modules.get(module_name), name, None):
            setattr(module, name, watched(read))


def open_for_reading() -> Iterator[bytes]:
    """The files that this process holds open only to read, such as those that it has mapped."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        # One of the descriptors was the listing's own, and is closed by now.
        with contextlib.suppress(OSError):
            is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            path = os.readlink(b"/proc/self/fd/%d" % descriptor)
            is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
            if is_read_only and is_file and not path.startswith(_NOT_DATA):
                yield path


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
