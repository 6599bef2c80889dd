"""The part of a key that comes from a call's arguments."""

import io
import marshal
from typing import Any

import numpy as np

from potluck._cache.held_files import stamps_of
from potluck._cache.job import Uncacheable
from potluck._fingerprint import fingerprint, report_dependence
from potluck._native import PlainHasher, digest_array, digest_bytes
from potluck._objects import data
from potluck._objects.trace import Trace
from potluck._samples.codec import ANY_OBJECT
from potluck._samples.pickling import is_plain_tensor

# Later versions mark the objects that are shared or interned, so equal values would differ.
_MARSHAL_VERSION = 2


def digest(arguments: tuple[Any, ...]) -> tuple[bytes, list[Any]]:
    """Digest arguments by type and value. Also returns the random generators that they hold."""
    if data.SCALARS.issuperset(map(type, arguments)):
        return digest_bytes(marshal.dumps(arguments, _MARSHAL_VERSION)), []
    if plain := PlainHasher(set(), _simplify, 2**32).digest(arguments):
        return plain, []
    if any(isinstance(value, io.IOBase) for value in data.contents(arguments)):
        raise Uncacheable("an argument is an open file. Pass its path or its bytes")
    found = fingerprint(arguments, "its arguments", trace=(trace := Trace()))
    if found.opaque:
        raise Uncacheable(found.opaque)
    report_dependence(set(map(id, trace.values)), {}, frozenset())
    files = [(stamp.path, stamp.state) for stamp in stamps_of(trace.files)]
    return digest_bytes(marshal.dumps([found.digest, files], _MARSHAL_VERSION)), trace.generators


def _simplify(value: Any) -> tuple[object, ...] | None:
    """Plain data for an array or a tensor, for which a fingerprint would take long."""
    if type(value) is np.ndarray and value.dtype.kind in "biufcSU":
        content = value.nbytes and digest_array(np.ascontiguousarray(value).reshape(-1).view("u1"))
        return "array", value.dtype.str, value.shape, content
    if is_plain_tensor(value):
        return "tensor", digest_bytes(ANY_OBJECT.dumps(value, canonical=True))
    return data.simplify(value)
