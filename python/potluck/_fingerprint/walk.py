"""The walk over an object graph.

An object's digest is made from the digests of its parts, so it does not matter whether two equal
parts are one object. The walk keeps its own stack, so depth is no limit.
"""

import os
import sys
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from potluck._fingerprint import code, configs, environment, imports
from potluck._fingerprint.arrays import Arrays, DataMode
from potluck._fingerprint.config_reads import ConfigReads
from potluck._fingerprint.objects import Describer
from potluck._fingerprint.outline import Outline, printable
from potluck._fingerprint.parts import (
    SHARED,
    UNREADABLE,
    Context,
    HeldConfig,
    HeldFile,
    LocalPath,
    Opaque,
    Parts,
    Trace,
    Uncounted,
    Versioned,
    is_generator,
    type_name,
)
from potluck._fingerprint.tables import MAX_PLAIN_LENGTH, Tables, is_table, read_table, simplify
from potluck._native import PlainHasher, digest_bytes
from potluck._support.interception import original_of

# Properties that invent a new object at each step would otherwise be followed for ever.
_MAX_DEPTH = 1_000_000
# A config that lies deeper than this counts in full, because its path would take long to build.
_MAX_CONFIG_DEPTH = 64
# Every worker searches for generators, so it reads only this far into a table that shows none.
_SEARCH_ROWS = 256
_NO_PARTS = digest_bytes(b"object")
_SEARCHED = (list, tuple, deque, dict, set, frozenset, np.ndarray)


@dataclass(slots=True)
class _Frame:
    value: object
    label: str
    parts: Parts
    generators_before: int = 0
    entries: list[bytes] = field(default_factory=list)


class Walk:
    def __init__(
        self,
        data: DataMode = "path",
        tables: Tables | None = None,
        audited: bool = False,
        trace: Trace | None = None,
        versioned: tuple[Versioned, ...] = (),
    ) -> None:
        """`versioned` has the functions with a version that this walk lies within."""
        self.opaque: str | None = None
        self.trace = trace or Trace()
        self.generators = self.trace.generators
        self._versioned = versioned
        names = _working_directory_names() if data == "path" else set()
        self._context = Context(
            is_searching=data == "skip",
            reads_tables=data == "path",
            is_audited=audited,
            local_extensions={found for name in names if (found := imports.extension(name))},
            trace=self.trace,
            skips_code=bool(versioned),
        )
        max_length = sys.maxsize if data == "content" else MAX_PLAIN_LENGTH
        self._plain = PlainHasher(names, simplify, max_length)
        self.outline = Outline(self._plain.digest)
        self._has_outline = data == "path"
        self._describer = Describer(Arrays(data), self._context)
        self._tables = tables
        self._configs = ConfigReads(self._context)
        self._stack: list[_Frame] = []
        self._depths: dict[int, int] = {}
        # This holds the objects too, so that the id of a temporary one is not reused.
        self._finished: dict[int, tuple[object, bytes]] = {}

    def digest_with_settings(self, root: object, name: str) -> bytes:
        """Digest `root`, and then the settings that the code in it turned out to read."""
        whole = self.digest(root, name)
        entries = [
            _entry(path.removeprefix(name), self.digest(value, path, config))
            for path, value, config in self._configs.parts()
        ]
        settings = [
            *environment.variables(self._context, self._plain.short_strings),
            *environment.library_settings(),
        ]
        if self._plain.saw_local_path:
            settings.append(("os.getcwd()", os.getcwd()))
        entries += [_entry(path, self.digest(value, path)) for path, value in settings]
        digest = digest_bytes(whole + b"".join(sorted(entries)))
        self.outline.end_with(name, root, digest)
        return digest

    def reuses_draws(self) -> bool:
        """Whether the code passes `randomize=`, which can have MONAI use its last draw again."""
        constants = (constant for block in self._context.code for constant in block.co_consts)
        return any(type(names) is tuple and "randomize" in names for names in constants)

    def digest(self, root: object, name: str, holder: object = None) -> bytes:
        top = _Frame(holder, "", iter([(name, root)]))
        self._stack.append(top)
        while self._stack:
            self._step(self._stack[-1])
        return top.entries[0][-16:] if top.entries else bytes(16)

    def _step(self, frame: _Frame) -> None:
        try:
            part = None if self._is_search_hopeless(frame) else next(frame.parts, None)
        except Exception:
            part = UNREADABLE
        if part is None:
            self._leave(frame)
        elif isinstance(part, Opaque):
            self._note_opaque(frame, part)
        elif isinstance(part, LocalPath):
            self._plain.saw_local_path = True
        elif isinstance(part, HeldFile):
            self.trace.files.append(HeldFile(part.path, part.is_mapped, frame.value))
        else:
            self._enter(frame, *part)

    def _is_search_hopeless(self, frame: _Frame) -> bool:
        return (
            self._context.is_searching
            and len(frame.entries) >= _SEARCH_ROWS * (1 + issubclass(type(frame.value), dict))
            and len(self.generators) == frame.generators_before
            and issubclass(type(frame.value), _SEARCHED)
        )

    def _enter(self, parent: _Frame, label: str, value: Any) -> None:
        if type(value) is Uncounted:
            if not self._context.is_searching:
                return
            value = value.value
        value = original_of(value)
        is_noted = not self._context.is_audited
        if type(value) is HeldConfig:
            is_near = len(self._stack) < _MAX_CONFIG_DEPTH
            if is_near and self._configs.postpone("".join(self._steps(label)), value):
                self.trace.values.append(value.value)
                self._configs.note_holder(value.value, parent.value, label)
                # Code can test whether a config is empty without naming an entry.
                kind = "config" if configs.entries(value.value) else "empty config"
                self._configs.note_holder(type(value.value), value.value, ".__class__")
                label, value, is_noted = kind + label, type(value.value), True
            else:
                value = value.value
        if finished := self._finished.get(id(value)):
            self._add(label, value, finished[1])
        elif depth := self._depths.get(id(value)):
            self._add(label, value, digest_bytes(b"cycle %d" % (len(self._stack) - depth)))
        elif digest := self._plain.digest(value):
            self.trace.values.append(value)
            self._add(label, value, digest, is_plain=True)
            return
        elif len(self._stack) > _MAX_DEPTH:
            self._note_opaque(parent, Opaque("which is nested without end"))
            return
        else:
            if is_generator(type(value)):
                self.generators.append(value)
            self.trace.values.append(value)
            parts = self._parts(value)
            self._depths[id(value)] = len(self._stack)
            self._stack.append(_Frame(value, label, parts, len(self.generators)))
        if not is_noted:
            self._configs.note_holder(value, parent.value, label)

    def _parts(self, value: Any) -> Parts:
        if type(value) is Versioned:
            return self._versioned_parts(value)
        is_native = self._context.reads_tables and is_table(value)
        return self._table_parts(value) if is_native else self._describer.parts(value)

    def _versioned_parts(self, value: Versioned) -> Parts:
        """Its subject gets a walk of its own, since the same code may count elsewhere."""
        yield ".version", value.version
        if self._context.is_searching:
            yield "", value.subject
        elif value not in self._versioned:
            within = (*self._versioned, value)
            walk = Walk("path", self._tables, self._context.is_audited, self.trace, within)
            yield "", walk.digest_with_settings(value.subject, "".join(self._steps("")))
            self.outline.texts |= walk.outline.texts
            self.opaque = self.opaque or walk.opaque

    def _table_parts(self, value: Any) -> Parts:
        read = partial(read_table, self._plain, self._describer.row_reader)
        table = self._tables.read(value, read) if self._tables else read(value)
        if not table.can_change:
            self.trace.frozen_tables.add(id(value))
        if table.has_local_path:
            yield LocalPath()
        yield "rows", table.digest
        for row, held in table.deferred:
            is_row = type(value) is not dict and row < len(value) and value[row] is held
            yield f"[{row}]" if is_row else "[...]", held

    def _leave(self, frame: _Frame) -> None:
        self._stack.pop()
        if not self._stack:
            return
        if issubclass(type(frame.value), set | frozenset):
            frame.entries.sort()
        digest = digest_bytes(b"object" + b"".join(frame.entries))
        del self._depths[id(frame.value)]
        self._finished[id(frame.value)] = (frame.value, digest)
        self._add(frame.label, frame.value, digest)

    def _add(self, label: str, value: object, digest: bytes, is_plain: bool = False) -> None:
        if self._context.skips_code and (name := code.name_of(value)) is not None:
            # A variable that holds one function or another is data, unlike a function's own name.
            if not code.is_own_name(label, name):
                digest = digest_bytes(_entry(name, digest))
            elif digest == _NO_PARTS:
                return
        self._stack[-1].entries.append(_entry(label, digest))
        if self._has_outline and self.outline.has_room(len(self._stack) - 1):
            self.outline.add(self._steps(label), value, digest, is_plain)

    def _steps(self, last: str) -> list[str]:
        return [*(frame.label for frame in self._stack[1:]), last]

    def _note_opaque(self, frame: _Frame, opaque: Opaque) -> None:
        self.trace.has_hidden_memory = True
        # A version vouches for what cannot be read, but not for data that changes out of sight.
        if self.opaque is None and (opaque is SHARED or not self._context.skips_code):
            is_module = type(frame.value) is imports.Imported
            kind = "module" if is_module else type_name(type(frame.value))
            path = printable("".join(self._steps("")))
            self.opaque = f"{path} is a {printable(kind)}, {opaque.cause}"


def _entry(label: str, digest: bytes) -> bytes:
    return label.encode(errors="backslashreplace") + b"\0" + digest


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
