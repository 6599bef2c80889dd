"""The parts of plain data: containers, attributes, tensors, images, and what is pickled."""

import contextlib
import copyreg
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from datetime import date, datetime
from pathlib import PosixPath, PurePosixPath
from typing import Any

import numpy as np

from potluck._objects.classes import slots
from potluck._objects.traversal import Parts, Visitor

SCALARS = frozenset[type]({int, float, complex, bool, str, bytes, type(None)})
CONTAINERS = (dict, list, tuple, set, frozenset, deque)
MAX_PLAIN_LENGTH = 256
"""A longer container is a *table*, whose items are most likely the rows of a dataset."""
NUMPY_NUMBERS = frozenset(np.dtype(code).type for code in "?bhilqBHILQefdFD")

Items = Iterator[tuple[str, Any]]


def key_label(key: object) -> str:
    """A subscript as a user would write it."""
    if type(key) is str:
        return f'["{key}"]'
    return f"[{key}]" if type(key) is int and key.bit_length() < 64 else "[...]"


def container_base(container: object) -> Any:
    """The built-in class whose methods read the container without running a subclass's code."""
    return next(base for base in (OrderedDict, *CONTAINERS) if issubclass(type(container), base))


def items(container: Any) -> Items:
    base = container_base(container)
    rows = base.items(container) if issubclass(base, dict) else base.__iter__(container)
    length = base.__len__(container)
    # Another thread cannot change a copy. But copying a table would write to the reference count
    # of every row, and so a forked worker would copy all the pages that the rows lie in.
    rows = rows if length > MAX_PLAIN_LENGTH else list(rows)
    if issubclass(base, dict):
        for key, item in rows:
            yield ".keys()", key
            yield key_label(key), item
    elif base in (set, frozenset):
        yield from (("{...}", member) for member in rows)
    else:
        fields = getattr(type(container), "_fields", ())
        for position, item in enumerate(rows):
            yield f".{fields[position]}" if len(fields) == length else f"[{position}]", item


def attributes(value: object, known_slots: list[Any] | None = None) -> dict[Any, Any]:
    """What an instance stores in its `__dict__` and its slots, sorted by name."""
    state = {}
    with contextlib.suppress(AttributeError):
        state.update(object.__getattribute__(value, "__dict__"))
    for slot in slots(type(value)) if known_slots is None else known_slots:
        with contextlib.suppress(AttributeError):
            state[slot.__name__] = slot.__get__(value)
    return dict(sorted(state.items(), key=lambda entry: str(entry[0])))


def labelled(state: dict[Any, Any]) -> Items:
    return ((f".{name}", item) for name, item in state.items())


def pickled_parts(value: Any) -> list[tuple[str, Any]] | str:
    """What the object hands to pickle, which leaves out its caches. That may be just its name."""
    reducer = copyreg.dispatch_table.get(type(value))
    recipe: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(recipe, str):
        return recipe
    build, arguments, state, rows, pairs = (*recipe, None, None, None)[:5]
    made = ".__reduce__()", (build, arguments, list(rows or ()), list(pairs or ()))
    # Pickle gives the state of an object with slots as a pair of its dict and its slots.
    halves = state if type(state) is tuple and len(state) == 2 else [state]
    if all(it is None or (type(it) is dict and set(map(type, it)) <= {str}) for it in halves):
        named = {name: item for half in halves for name, item in (half or {}).items()}
        return [made, *labelled(dict(sorted(named.items())))]
    return [made, (".__getstate__()", state)]


def plain_tensor(value: Any) -> Any:
    """The tensor without its gradient, got without running a subclass's code."""
    with sys.modules["torch"]._C.DisableTorchFunctionSubclass():
        return value.detach()


def dense_parts(tensor: Any) -> list[tuple[str, Any]] | None:
    """The ordinary tensors that an unusual one consists of, or None for an ordinary one."""
    if tensor.is_nested:
        return [(".unbind()", tensor.unbind())]
    if tensor.is_quantized:
        return [(".dequantize()", tensor.dequantize())]
    if tensor.layout != sys.modules["torch"].strided:
        sparse = tensor.to_sparse().coalesce()
        parts = {"shape": tuple(tensor.shape), "indices()": sparse.indices()}
        return list(labelled(parts | {"values()": sparse.values()}))
    return [(".shape", tuple(tensor.shape))] if tensor.is_meta else None


def image_parts(image: Any) -> Items:
    """What decides the colours of a Pillow image."""
    yield ".mode", image.mode
    yield ".getpalette()", image.getpalette()
    yield '.info["transparency"]', image.info.get("transparency")
    yield "", np.asarray(image)


def simplify(value: Any) -> tuple[object, ...] | None:
    """Plain data that stands for a small immutable object, or None for any other."""
    cls = type(value)
    if cls is PosixPath or cls is PurePosixPath:
        return cls.__name__, str(value)
    if cls is date or (cls is datetime and value.tzinfo is None and not value.fold):
        return "date", value.isoformat()
    if cls is int:
        return "int", hex(value)
    if cls is str:  # It is a file name that is not valid UTF-8.
        return "str", value.partition("/")[0].encode(errors="replace"), ascii(value)
    if cls is np.str_:
        return "numpy.str_", str(value)
    if type(cls) is type and cls in NUMPY_NUMBERS:
        return value.dtype.str, value.tobytes()
    return None


class _Contents(Visitor):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[Any] = []

    def enter(self, label: str, value: Any) -> Parts | None:
        is_container = issubclass(type(value), CONTAINERS)
        if is_container and not self.is_new(value):
            return None
        self.found.append(value)
        return items(value) if is_container else None


def contents(*roots: object) -> list[Any]:
    """The roots and all that lies in their containers, however deep. No attribute is followed."""
    visitor = _Contents()
    visitor.visit(*roots)
    return visitor.found
