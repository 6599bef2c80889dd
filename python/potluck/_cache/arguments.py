"""The part of a key that comes from a call's arguments."""

import io
import marshal
from pathlib import PurePath
from typing import Any

import numpy as np

from potluck._cache.held_files import stamps_of
from potluck._cache.job import Uncacheable
from potluck._fingerprint import Trace, fingerprint
from potluck._native import digest_array, digest_bytes
from potluck._samples import pickling
from potluck._samples.codec import ANY_OBJECT

_SCALARS = frozenset({int, str, float, bool, bytes, complex, type(None)})
# Later versions mark the objects that are shared or interned, so equal values would differ.
_MARSHAL_VERSION = 2
_MAX_DEPTH = 16


def digest(arguments: tuple[Any, ...]) -> tuple[bytes, list[Any]]:
    """Digest arguments by type and value. Also returns the random generators that they hold."""
    if _SCALARS.issuperset(map(type, arguments)):
        return digest_bytes(marshal.dumps(arguments, _MARSHAL_VERSION)), []
    trace = Trace()
    plain = [_plain(value, trace, 0) for value in arguments]
    files = [(stamp.path, stamp.state) for stamp in stamps_of(trace.files)]
    return digest_bytes(marshal.dumps([plain, files], _MARSHAL_VERSION)), trace.generators


def _plain(value: Any, trace: Trace, depth: int) -> Any:
    """What `marshal` can write and no other value gives. All but scalars become tagged tuples."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind in (tuple, list) and _SCALARS.issuperset(map(type, value)):
        return kind.__name__, value
    if kind in (tuple, list, dict) and depth < _MAX_DEPTH:
        items = value.items() if kind is dict else value
        return kind.__name__, [_plain(item, trace, depth + 1) for item in items]
    if isinstance(value, PurePath) and kind.__module__.startswith("pathlib"):
        return kind.__name__, str(value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8) if value.nbytes else None
        return kind.__name__, value.dtype.str, value.shape, data is not None and digest_array(data)
    if pickling.is_plain_tensor(value):
        return "tensor", digest_bytes(ANY_OBJECT.dumps(value, canonical=True))
    if isinstance(value, io.IOBase):
        raise Uncacheable("an argument is an open file. Pass its path or its bytes")
    found = fingerprint(value, "an argument", trace=trace)
    if found.opaque:
        raise Uncacheable(found.opaque)
    return "object", found.digest
