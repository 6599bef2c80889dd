"""The inputs and outputs of a shared model, as columns of bytes.

They are nested arrays with a leading batch axis, so each array is a column already. The schema
says everything but the number of rows, and calls with equal schemas can share a batch.
"""

import collections
import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from potluck._native import PackedRows, Schema
from potluck._samples.decode import reader_of
from potluck._samples.pickling import Pickling, bytes_of, numpy_view
from potluck._samples.schema import dense, dump_schema, fields
from potluck.errors import InvalidArgument

# Below this, one more copy is cheaper than lending an array's memory.
_COPIED_BELOW = 16 << 10
_NONE = Schema.Fields("types:NoneType", None, ())
# The model's process cannot import a class from the caller's script. So a named tuple is described
# by its name and fields, under this made-up module, and the other side makes a class like it.
_NAMED_TUPLES = "<named tuples>"


class _Classes(Pickling):
    def find_class(self, module: str, name: str) -> Any:
        if module != _NAMED_TUPLES:
            return super().find_class(module, name)
        return collections.namedtuple(*name.split(" ", 1), rename=True)


_CLASSES = _Classes(allows_objects=True)


def pack(value: Any, what: str) -> PackedRows:
    """`what` names the value in an error."""
    # One small array is the usual call, and its caller has just woken up with cold CPU caches.
    if type(value) is np.ndarray and 0 < value.nbytes < _COPIED_BELOW and (shape := value.shape):
        return PackedRows(_array_schema(value.dtype, shape[1:], what), shape[0], [value.tobytes()])
    arrays: list[Any] = []
    schema = dump_schema(_describe(value, arrays, what))
    sizes = set(map(len, arrays))
    if len(sizes) != 1 or not 0 < len(arrays[0]) < 2**32:
        shapes = [array.shape for array in arrays]
        raise InvalidArgument(f"{what} needs one batch size of at least 1, but has shapes {shapes}")
    columns = [it.tobytes() if it.nbytes < _COPIED_BELOW else bytes_of(it) for it in arrays]
    return PackedRows(schema, sizes.pop(), columns)


def unpack(rows: PackedRows) -> Any:
    return reader_of(rows.schema, _CLASSES).stacked(rows.count, iter(rows.columns))


@functools.lru_cache(maxsize=1024)
def _array_schema(dtype: Any, row_shape: tuple[int, ...], what: str) -> bytes:
    return dump_schema(_describe(np.empty((0, *row_shape), dtype), [], what))


def _describe(value: Any, arrays: list[Any], what: str) -> Schema:
    """This also appends the value's arrays to `arrays`."""
    if type(value) is np.ndarray:
        return dense(np.ndarray, value.dtype, _add_column(value, arrays, what))
    if isinstance(value, list | tuple):
        children = tuple([_describe(item, arrays, what) for item in value])
        if names := getattr(value, "_fields", None):
            return _named_tuple(type(value).__name__, tuple(names), children)
        return fields(list if isinstance(value, list) else tuple, None, children)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return dense(torch.Tensor, value.dtype, _add_column(numpy_view(value), arrays, what))
    if isinstance(value, Mapping):
        for key in value:
            if type(key) not in (str, int):
                raise InvalidArgument(f"{what} has the key {key!r}; keys must be str or int")
        children = tuple([_describe(item, arrays, what) for item in value.values()])
        return fields(dict, tuple(value), children)
    if value is None:
        return _NONE
    if hasattr(value, "__array__"):
        return _describe(np.asarray(value), arrays, what)
    raise InvalidArgument(f"{what} holds a {type(value).__name__}, which is no array or tensor")


@functools.lru_cache(maxsize=1024)
def _named_tuple(name: str, names: tuple[str, ...], children: tuple[Schema, ...]) -> Schema:
    return Schema.Fields(f"{_NAMED_TUPLES}:{name} {' '.join(names)}", None, children)


def _add_column(array: Any, arrays: list[Any], what: str) -> tuple[int, ...]:
    """Returns the shape of one row."""
    if not array.ndim:
        raise InvalidArgument(f"{what} holds the scalar {array}, which has no batch axis")
    if array.dtype.kind not in "biufcmMSU":
        raise InvalidArgument(f"{what} holds an array of {array.dtype}, which has no plain bytes")
    arrays.append(array)
    return array.shape[1:]  # type: ignore[no-any-return]
