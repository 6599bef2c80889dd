"""Nested arrays with a leading batch axis, to flat columns of bytes and back.

The schema says everything but the number of rows: the nesting, and each array's kind, type and
row shape. It is the `repr` of plain tuples, so equal inputs have equal schemas in any process.
"""

import ast
import collections
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from potluck._native import PackedRows
from potluck.errors import InvalidArgument

_Builder = Callable[[int, Iterator[Any]], Any]
_BYTE = np.dtype(np.uint8)
# Below this, one more copy is cheaper than lending an array's memory.
_COPIED_BELOW = 16 << 10


def pack(value: Any, what: str) -> PackedRows:
    # A caller wakes with cold caches, so for one small array each step saved here counts.
    if type(value) is np.ndarray and 0 < value.nbytes < _COPIED_BELOW and (shape := value.shape):
        return PackedRows(_array_schema(value.dtype, shape[1:], what), shape[0], [value.tobytes()])
    arrays: list[Any] = []
    schema = _encode(_describe(value, arrays, what))
    sizes = set(map(len, arrays))
    if len(sizes) != 1 or not 0 < len(arrays[0]) < 2**32:
        shapes = [array.shape for array in arrays]
        raise InvalidArgument(f"{what} needs one batch size of at least 1, but has shapes {shapes}")
    return PackedRows(schema, sizes.pop(), list(map(_bytes, arrays)))


def unpack(rows: PackedRows) -> Any:
    return _decode(rows.schema)(rows.count, iter(rows.columns))


def _bytes(array: Any) -> Any:
    return array.tobytes() if array.nbytes < _COPIED_BELOW else array.ravel().view(_BYTE)


@functools.lru_cache(maxsize=1024)
def _array_schema(dtype: Any, row_shape: tuple[int, ...], what: str) -> bytes:
    return _encode(_leaf(np.empty((0, *row_shape), dtype), None, [], what))


def _describe(value: Any, arrays: list[Any], what: str) -> Any:
    if type(value) is np.ndarray:
        return _leaf(value, None, arrays, what)
    if isinstance(value, list | tuple):
        children = tuple([_describe(item, arrays, what) for item in value])
        if fields := getattr(value, "_fields", None):
            return "namedtuple", children, type(value).__name__, tuple(fields)
        return "list" if isinstance(value, list) else "tuple", children
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _leaf(_from_torch(torch, value), str(value.dtype), arrays, what)
    if isinstance(value, Mapping):
        for key in value:
            if type(key) not in (str, int):
                raise InvalidArgument(f"{what} has the key {key!r}; keys must be str or int")
        children = tuple([_describe(item, arrays, what) for item in value.values()])
        return "dict", children, tuple(value)
    if value is None:
        return "none", ()
    if hasattr(value, "__array__"):
        return _leaf(np.asarray(value), None, arrays, what)
    raise InvalidArgument(f"{what} holds a {type(value).__name__}, which is no array or tensor")


def _leaf(array: Any, torch_dtype: str | None, arrays: list[Any], what: str) -> Any:
    if not array.ndim:
        raise InvalidArgument(f"{what} holds the scalar {array}, which has no batch axis")
    if array.dtype.kind not in "biufcmMSU":
        raise InvalidArgument(f"{what} holds an array of {array.dtype}, which has no plain bytes")
    arrays.append(array)
    return "array", (), array.dtype.str, array.shape[1:], torch_dtype


def _from_torch(torch: Any, tensor: Any) -> Any:
    if tensor.is_floating_point() and tensor.itemsize <= 2:
        # NumPy has no bfloat16 or float8, so small floats travel as integers.
        tensor = tensor.detach().view(torch.int16 if tensor.itemsize == 2 else torch.int8)
    return tensor.numpy(force=True)


@functools.lru_cache(maxsize=1024)
def _encode(description: Any) -> bytes:
    return ascii(description).encode()


@functools.lru_cache(maxsize=1024)
def _decode(schema: bytes) -> _Builder:
    return _builder(*ast.literal_eval(schema.decode()))


def _builder(kind: str, children: Any, *details: Any) -> _Builder:
    if kind == "array":
        return _array_builder(*details)
    builders = [_builder(*child) for child in children]
    join = _container(kind, *details)
    return lambda rows, columns: join([build(rows, columns) for build in builders])


def _container(kind: str, *details: Any) -> Callable[[list[Any]], Any]:
    if kind == "dict":
        return lambda values: dict(zip(details[0], values, strict=True))
    if kind == "namedtuple":
        named: Any = collections.namedtuple
        return named(*details, rename=True)._make  # type: ignore[no-any-return]
    if kind == "none":
        return lambda _: None
    return list if kind == "list" else tuple


def _array_builder(typestr: str, shape: tuple[int, ...], torch_dtype: str | None) -> _Builder:
    dtype = np.dtype(typestr)

    def array(rows: int, columns: Iterator[Any]) -> Any:
        return np.ndarray((rows, *shape), dtype, next(columns))

    if torch_dtype is None:
        return array
    import torch

    target = getattr(torch, torch_dtype.removeprefix("torch."))
    if target.is_floating_point and dtype.kind == "i":
        return lambda rows, columns: torch.from_numpy(array(rows, columns)).view(target)
    return lambda rows, columns: torch.from_numpy(array(rows, columns))
