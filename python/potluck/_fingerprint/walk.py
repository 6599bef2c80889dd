"""The walk over an object graph.

An object's digest is made from the digests of its parts, so it does not matter whether two equal
parts are one object. The walk keeps its own stack, so depth is no limit.
"""

import os
from dataclasses import dataclass, field
from pathlib import PosixPath, PurePosixPath
from typing import Any

import numpy as np

from potluck._fingerprint.arrays import Arrays, DataMode
from potluck._fingerprint.objects import Describer, is_generator
from potluck._fingerprint.parts import UNREADABLE, LocalPath, Opaque, Parts, Uncounted, type_name
from potluck._fingerprint.tables import Tables
from potluck._native import PlainHasher, digest_bytes

# Properties that invent a new object at each step would otherwise be followed for ever.
_MAX_DEPTH = 1_000_000
_MAX_PATH = 200
# The outline has up to this many parts from each of this many levels.
_OUTLINE_WIDTH, _OUTLINE_DEPTH = 96, 6
# Every worker searches for generators, so it reads only this far into a table that shows none.
_SEARCH_ROWS = 256
_UNTELLING = (".__code__", ".keys()", "[...]")
_NUMPY_NUMBERS = frozenset(np.dtype(code).type for code in "?bhilqBHILQefdFD")


@dataclass(slots=True)
class _Frame:
    value: object
    label: str
    parts: Parts
    generators_before: int = 0
    entries: list[bytes] = field(default_factory=list)


class Walk:
    def __init__(self, data: DataMode = "path", tables: Tables | None = None) -> None:
        self._tables = tables
        self._name = ""
        self._searching = data == "skip"
        self.opaque: str | None = None
        self.generators: list[Any] = []
        self.outline: dict[str, bytes] = {}
        self._outline_room = [_OUTLINE_WIDTH] * (_OUTLINE_DEPTH + 1) if data == "path" else []
        names = _working_directory_names() if data == "path" else set()
        self._plain = PlainHasher(names, _simplify)
        self._describer = Describer(Arrays(data), names)
        self._stack: list[_Frame] = []
        self._depths: dict[int, int] = {}
        # Holds the objects too, so that the id of a temporary is not reused.
        self._finished: dict[int, tuple[object, bytes]] = {}
        self._generator_ids: set[int] = set()

    def digest(self, root: object, name: str) -> bytes:
        top = _Frame(None, "", iter([("", root)]))
        self._name = name
        self._stack.append(top)
        while self._stack:
            self._step(self._stack[-1])
        if self._plain.saw_local_path:
            top.entries.append(os.getcwdb())
        return digest_bytes(b"".join(top.entries))

    def _step(self, frame: _Frame) -> None:
        try:
            part = next(frame.parts, None)
        except Exception:
            part = UNREADABLE
        is_barren = (
            len(frame.entries) >= _SEARCH_ROWS
            and self._is_searched_table(frame.value)
            and len(self.generators) == frame.generators_before
        )
        if part is None or is_barren:
            self._leave(frame)
        elif isinstance(part, Opaque):
            self._note_opaque(frame, part)
        elif isinstance(part, LocalPath):
            self._plain.saw_local_path = True
        else:
            self._enter(frame, *part)

    def _enter(self, parent: _Frame, label: str, value: Any) -> None:
        if type(value) is Uncounted:
            if not self._searching:
                return
            value = value.value
        digest = self._known_digest(value)
        if digest is not None:
            self._add(label, digest)
        elif len(self._stack) > _MAX_DEPTH:
            self._note_opaque(parent, Opaque("which is nested without end"))
        else:
            if is_generator(type(value)) and id(value) not in self._generator_ids:
                self._generator_ids.add(id(value))
                self.generators.append(value)
            self._depths[id(value)] = len(self._stack)
            self._stack.append(
                _Frame(value, label, self._describer.parts(value), len(self.generators))
            )

    def _known_digest(self, value: object) -> bytes | None:
        if finished := self._finished.get(id(value)):
            return finished[1]
        if depth := self._depths.get(id(value)):
            return digest_bytes(b"cycle %d" % (len(self._stack) - depth))
        if self._tables:
            return self._tables.digest(value, self._plain)
        return None if self._is_searched_table(value) else self._plain.digest(value)

    def _is_searched_table(self, value: Any) -> bool:
        return self._searching and type(value) in (list, tuple, dict) and len(value) > _SEARCH_ROWS

    def _leave(self, frame: _Frame) -> None:
        self._stack.pop()
        if not self._stack:
            return
        if issubclass(type(frame.value), set | frozenset):
            frame.entries.sort()
        digest = digest_bytes(b"object" + b"".join(frame.entries))
        del self._depths[id(frame.value)]
        self._finished[id(frame.value)] = (frame.value, digest)
        self._add(frame.label, digest)

    def _add(self, label: str, digest: bytes) -> None:
        self._stack[-1].entries.append(label.encode(errors="backslashreplace") + b"\0" + digest)
        level = len(self._stack) - 1
        if level < len(self._outline_room) and self._outline_room[level]:
            steps = [*(frame.label for frame in self._stack), label][2:]
            if all(map(_is_telling, steps)):
                self._outline_room[level] -= 1
                self.outline[_printable(self._name + "".join(steps))] = digest

    def _note_opaque(self, frame: _Frame, opaque: Opaque) -> None:
        kind = type_name(type(frame.value))
        if self.opaque is None:
            path = _printable(self._name + "".join(step.label for step in self._stack))
            self.opaque = f"{path} is a {_printable(kind)}, {opaque.cause}"


def _printable(path: str) -> str:
    if len(path) > _MAX_PATH:
        path = f"{path[: _MAX_PATH // 2]}...{path[-_MAX_PATH // 2 :]}"
    return path if path.isprintable() else ascii(path)[1:-1]


def _is_telling(label: str) -> bool:
    """Whether a user would know the step, and it leads to one part only."""
    return label.startswith((".", "[", " -> ")) and label not in _UNTELLING


def _simplify(value: Any) -> tuple[object, ...] | None:
    """Plain data for the small objects that fill long lists, to keep those on the fast path."""
    cls = type(value)
    if cls is PosixPath or cls is PurePosixPath:
        return cls.__name__, str(value)
    if cls is int:
        return "int", hex(value)
    if cls is str:  # A file name that is not valid UTF-8.
        return "str", value.partition("/")[0].encode(errors="replace"), ascii(value)
    if cls is np.str_:
        return "numpy.str_", str(value)
    if type(cls) is type and cls in _NUMPY_NUMBERS:
        return value.dtype.str, value.tobytes()
    return None


def _working_directory_names() -> set[str]:
    """What the first component of a relative path to existing data can be."""
    try:
        os.getcwd()
    except OSError:
        return set()
    try:
        names = os.listdir()
    except OSError:
        names = []
    return {".", "..", *(name.encode(errors="replace").decode() for name in names)}
