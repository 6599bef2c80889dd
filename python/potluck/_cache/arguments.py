"""The part of a key that comes from a call's arguments, and the files that they name."""

import io
import marshal
import os
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

from potluck._fingerprint import fingerprint
from potluck._native import digest_array, digest_bytes
from potluck._samples import pickling

_SCALARS = frozenset({int, str, float, bool, bytes, complex, type(None)})
# Later versions mark the objects that are shared or interned, so equal values would differ.
_MARSHAL_VERSION = 2
_MAX_DEPTH = 16
_MAX_PATH = 4096
# An argument that is an object is searched for paths this far.
_MAX_OBJECT_PARTS = 1000


class Uncacheable(Exception):
    """No key can be made. The message says why."""


def digest(arguments: tuple[Any, ...], objects: list[Any]) -> bytes:
    """Digest arguments by type and value. Those that are not plain data are added to `objects`."""
    is_flat = _SCALARS.issuperset(map(type, arguments))
    plain = arguments if is_flat else [_plain(value, objects, 0) for value in arguments]
    return digest_bytes(marshal.dumps(plain, _MARSHAL_VERSION))


def _plain(value: Any, objects: list[Any], depth: int) -> Any:
    """What `marshal` can write and no other value gives. All but scalars become tagged tuples."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind in (tuple, list) and _SCALARS.issuperset(map(type, value)):
        return kind.__name__, value
    if kind in (tuple, list, dict) and depth < _MAX_DEPTH:
        items = value.items() if kind is dict else value
        return kind.__name__, [_plain(item, objects, depth + 1) for item in items]
    if isinstance(value, PurePath) and kind.__module__.startswith("pathlib"):
        return kind.__name__, str(value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8) if value.nbytes else None
        return kind.__name__, value.dtype.str, value.shape, data is not None and digest_array(data)
    if pickling.is_plain_tensor(value):
        return "tensor", digest_bytes(pickling.dumps(value, plain_only=False, canonical=True))
    if isinstance(value, io.IOBase):
        raise Uncacheable("an argument is an open file. Pass its path or its bytes")
    found = fingerprint(value, "an argument")
    if found.opaque:
        raise Uncacheable(found.opaque)
    objects.append(value)
    return "object", found.digest


def possible_paths(arguments: tuple[Any, ...]) -> Iterator[tuple[bytes, bool]]:
    """Each text that could name a file, and whether it looks like a path even if it names none."""
    pending: list[tuple[Any, bool]] = [(arguments, False)]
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
            if path := _as_path(value):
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
            pending.append((value.to_numpy(), True))
        elif not callable(value):
            pending += [(item, True) for item in _attributes(value)]


def _attributes(value: object) -> list[Any]:
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
    held = [getattr(value, name, None) for name in slots if not name.startswith("__")]
    return [*held, *getattr(value, "__dict__", {}).values()]


def _as_path(value: Any) -> bytes | None:
    if isinstance(value, str | bytes) and len(value) >= _MAX_PATH:
        return None
    try:
        path = os.fsencode(value)
    except (TypeError, ValueError):
        return None
    return None if b"\0" in path else path
