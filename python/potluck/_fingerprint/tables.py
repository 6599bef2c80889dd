"""Long lists, tuples and dicts, which native code reads together with the instances in them."""

import contextlib
import inspect
from collections.abc import Callable
from datetime import date, datetime
from pathlib import PosixPath, PurePosixPath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from potluck._fingerprint.arrays import Arrays
from potluck._native import PlainHasher, holds_same
from potluck._objects.classes import slots
from potluck._objects.data import MAX_PLAIN_LENGTH, NUMPY_NUMBERS, simplify
from potluck._objects.describers import Describer, Instance
from potluck._support.loaded import loaded

# A list or tuple that holds more than plain data is read as a table from this length on.
MIN_ROWS = 32
_LONG_ROWS = 10_000
_SIMPLE = NUMPY_NUMBERS | {PosixPath, PurePosixPath, date, datetime, int, str, np.str_}


class RowLayout(NamedTuple):
    """Tells native code where the instances of a class keep their attributes."""

    slots: list[str]
    has_dict: bool
    names: list[str]
    """The names in the first instance's `__dict__`. Others may have different ones."""
    may_be_inline: bool
    """Whether looking up one of `names` can only give what the instance itself holds."""

    @classmethod
    def of(cls, first: object, slots: list[Any]) -> "RowLayout | None":
        kind = type(first)
        if any(inspect.getattr_static(kind, slot.__name__) is not slot for slot in slots):
            return None  # A subclass hides the slot.
        state = {}
        with contextlib.suppress(AttributeError):
            state = object.__getattribute__(first, "__dict__")
        names = sorted(name for name in state if type(name) is str)
        on_class = [vars(base)[it] for base in kind.__mro__ for it in names if it in vars(base)]
        # A dataclass keeps its defaults on the class, but it stores every field in the instance.
        are_defaults = hasattr(kind, "__dataclass_fields__") and not any(
            hasattr(type(value), "__get__") for value in on_class
        )
        is_plain = not slots and not issubclass(kind, tuple) and (not on_class or are_defaults)
        return cls([slot.__name__ for slot in slots], bool(kind.__dictoffset__), names, is_plain)


class Table(NamedTuple):
    digest: bytes
    deferred: list[tuple[int, object]]
    """The objects that the digest does not cover, each with the first row that holds it."""
    has_local_path: bool
    can_change: bool
    """Whether a row could change while it stays the same object."""


class Tables:
    """Remembers long tables of immutable rows, for as long as the rows are the same objects."""

    def __init__(self) -> None:
        # Holding the rows keeps any other object from taking the address of one.
        self._known: dict[int, tuple[type, tuple[object, ...], Table]] = {}
        self._earlier: dict[int, tuple[type, tuple[object, ...], Table]] = {}

    def begin_fingerprint(self) -> None:
        """A table that this fingerprint does not meet is forgotten when the next one begins."""
        self._earlier, self._known = self._known, {}

    def read(self, value: Any, read: Callable[[Any], Table]) -> Table:
        if type(value) is dict or len(value) < _LONG_ROWS:
            return read(value)
        known = self._known.get(id(value)) or self._earlier.pop(id(value), None)
        if known is None or known[0] is not type(value) or not holds_same(value, known[1]):
            table = read(value)
            if table.can_change:
                return table
            known = type(value), tuple(value), table
        self._known[id(value)] = known
        return known[2]


def is_table(value: Any) -> bool:
    """Whether a value that is not plain data is read as a table."""
    if type(value) is dict:
        return len(value) > MAX_PLAIN_LENGTH
    return (type(value) is list or type(value) is tuple) and len(value) >= MIN_ROWS


def read_table(hasher: PlainHasher, reader_of: Callable[[Any], object], value: object) -> Table:
    """`reader_of` is given the first row of each class that is not simple. See `digest_table`."""

    def how_to_read(first: object) -> object:
        is_simple = type(type(first)) is type and type(first) in _SIMPLE
        return simplify if is_simple else reader_of(first)

    seen_before, hasher.saw_local_path = hasher.saw_local_path, False
    try:
        digest, deferred, can_change = hasher.digest_table(value, how_to_read)
        return Table(digest, deferred, hasher.saw_local_path, can_change)
    finally:
        hasher.saw_local_path |= seen_before


def row_reader(describer: Describer, arrays: Arrays, rows: int, first: Any) -> object:
    """How native code can read the instances of a class in a table, given the first one."""
    cls = type(first)
    if cls is np.ndarray:
        return None  # Native code knows this class.
    if cls is loaded("torch", "Tensor"):
        return arrays.tensor_layout(is_long_table=rows >= _LONG_ROWS)
    describe = describer.of_class(cls)
    is_record = isinstance(describe, Instance) and describe.is_plain_record
    return RowLayout.of(first, slots(cls)) if is_record or cls is SimpleNamespace else None
