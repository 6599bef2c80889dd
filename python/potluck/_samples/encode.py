"""Writes samples into a block, one column for each leaf that they have in common."""

import collections
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck._native import BULK_BYTES, Schema, copy_rows
from potluck._samples.pickling import Pickling, in_memory_order, is_plain_tensor, tensor_over
from potluck._samples.schema import dense, dump_schema, fields, objects, ragged
from potluck._samples.unwritten import Unwritten

# Deeper structures, and longer lists of scalars, are not taken apart.
_MAX_DEPTH = 32
_MAX_SCALARS = 32
_LARGE_ROW_BYTES = 128 << 10
_SCALARS = (int, float, bool, str, bytes)
_NUMBER_DTYPES = {bool: "?", int: "<i8", float: "<f8"}

_Bytes = NDArray[np.uint8]
_Axes = tuple[int, ...] | None


class Encoded:
    """Samples that are ready to be written. Arrays and tensors are copied only then."""

    def __init__(self, samples: Sequence[Any], pickling: Pickling, keeps_layout: bool) -> None:
        self.rows, self._pickling, self._keeps_layout = len(samples), pickling, keeps_layout
        self.widths: list[int | list[int]] = []
        """For each column, the size of a row in bytes, or a list of sizes if its rows differ."""
        self._writers: list[tuple[int, Callable[[_Bytes], object]]] = []
        self.is_permuted = False
        """Whether it has kept the layout of an array that is not in C order."""
        self.schema = dump_schema(self._describe(samples, 0))

    @property
    def size(self) -> int:
        return sum(column_sizes(self.rows, self.widths))

    def write(self, block: _Bytes, starts: list[int]) -> None:
        for (size, write), start in zip(self._writers, starts, strict=True):
            if size:
                write(block[start : start + size])

    def _describe(self, values: Sequence[Any], depth: int) -> Schema:
        schema: Schema | None = None
        kinds = set(map(type, values))
        if Unwritten in kinds:
            if len({isinstance(it, Unwritten) and it.shape for it in values}) == 1:
                return self._unwritten(values)
            values = [it.tensor() if isinstance(it, Unwritten) else it for it in values]
            return self._describe(values, depth)
        if len(kinds) == 1:
            first = values[0]
            if type(first) in (np.ndarray, np.memmap):
                schema = self._in_memory_order(values, self._arrays)
            elif type(first) in _NUMBER_DTYPES or isinstance(first, np.number | np.bool_):
                schema = self._numbers(values)
            elif is_plain_tensor(first):
                schema = self._in_memory_order(values, self._tensors)
            elif depth < _MAX_DEPTH:
                schema = self._fields(values, depth + 1)
            if schema is None and type(first) is list:
                schema = self._lists(values)
        return self._objects(values) if schema is None else schema

    def _in_memory_order(
        self, values: Sequence[Any], describe: Callable[[Sequence[Any], _Axes], Schema | None]
    ) -> Schema | None:
        """`describe` gets the arrays or tensors to write, and the axes that the reader permutes."""
        reordered = list(filter(None, map(in_memory_order, values))) if self._keeps_layout else []
        if not reordered:
            return describe(values, None)
        self.is_permuted = True
        layouts = {(value.shape, axes) for value, axes in reordered}
        # A column has one layout, so rows with several are pickled, which keeps each.
        if len(reordered) < len(values) or len(layouts) > 1:
            return None
        return describe([value for value, _ in reordered], reordered[0][1])

    def _add_dense(self, row_bytes: int, write: Callable[[_Bytes], object]) -> None:
        self.widths.append(row_bytes)
        self._writers.append((row_bytes * self.rows, write))

    def _add_ragged(
        self, shapes: Sequence[Sequence[int]], item_bytes: int, write: Callable[[_Bytes], object]
    ) -> None:
        sides = np.array(shapes, "<u4")
        self._add_dense(sides[0].nbytes, lambda into: np.copyto(into, sides.ravel().view(np.uint8)))
        lengths = [math.prod(shape) * item_bytes for shape in shapes]
        self.widths.append(lengths)
        self._writers.append((sum(lengths), write))

    def _arrays(self, arrays: Sequence[Any], axes: _Axes) -> Schema | None:
        dtype, shape = arrays[0].dtype, arrays[0].shape
        if dtype.kind not in "biufc":
            return None
        if len({(a.dtype, a.shape) for a in arrays}) > 1:
            if dtype.kind == "c" or len({(a.dtype, a.ndim) for a in arrays}) > 1:
                return None
            shapes = [array.shape for array in arrays]
            self._add_ragged(shapes, dtype.itemsize, partial(_write_ragged_arrays, arrays))
            return ragged(np.ndarray, dtype, len(shape))
        self._add_dense(arrays[0].nbytes, partial(_write_arrays, arrays))
        return dense(np.ndarray, dtype, shape, axes)

    def _numbers(self, numbers: Sequence[Any]) -> Schema | None:
        python_dtype = _NUMBER_DTYPES.get(type(numbers[0]))
        try:
            array = np.array(numbers, python_dtype)
        except OverflowError:
            return None
        if array.dtype.kind not in "biufc":
            return None
        self._add_dense(array.itemsize, lambda into: np.copyto(into, array.view(np.uint8)))
        return dense(type(numbers[0]) if python_dtype else np.generic, array.dtype, ())

    def _tensors(self, tensors: Sequence[Any], axes: _Axes) -> Schema | None:
        first = tensors[0]
        if len({(t.dtype, t.layout, t.is_nested, t.requires_grad) for t in tensors}) > 1:
            return None
        shapes = [tensor.shape for tensor in tensors]
        if len(set(shapes)) > 1:
            if len(set(map(len, shapes))) > 1 or not all(map(is_plain_tensor, tensors)):
                return None
            self._add_ragged(shapes, first.element_size(), partial(_write_ragged_tensors, tensors))
            return ragged(type(first), first.dtype, first.ndim)
        shape = tuple(first.shape)
        self._add_dense(math.prod(shape) * first.element_size(), partial(_write_tensors, tensors))
        return dense(type(first), first.dtype, shape, axes)

    def _unwritten(self, tensors: Sequence[Unwritten]) -> Schema:
        torch, shape = sys.modules["torch"], tensors[0].shape
        self._add_dense(math.prod(shape) * torch.float32.itemsize, partial(_write_rows, tensors))
        return dense(torch.Tensor, torch.float32, shape)

    def _fields(self, values: Sequence[Any], depth: int) -> Schema | None:
        first, cls = values[0], type(values[0])
        if cls in (dict, collections.OrderedDict):
            keys = tuple(first)
            if not set(map(type, keys)) <= {str, int} or len(set(map(tuple, values))) > 1:
                return None
            children = [self._describe([value[key] for value in values], depth) for key in keys]
            return fields(cls, keys, tuple(children))
        if cls not in (tuple, list) and not (issubclass(cls, tuple) and hasattr(cls, "_fields")):
            return None
        is_long = len(first) > _MAX_SCALARS and (self.rows > 1 or isinstance(first[0], _SCALARS))
        if is_long or len(set(map(len, values))) > 1:
            return None
        columns = zip(*values, strict=True)
        return fields(cls, None, tuple(self._describe(column, depth) for column in columns))

    def _lists(self, lists: Sequence[list[Any]]) -> Schema | None:
        """Lists of Python numbers, such as tokens, or lists of equally long ones, such as boxes."""
        shapes: list[tuple[int, ...]] = [(len(items),) for items in lists]
        items = list(itertools.chain.from_iterable(lists))
        if (kinds := set(map(type, items))) == {list} and len(set(map(len, items))) == 1:
            shapes = [(*shape, len(items[0])) for shape in shapes]
            items = list(itertools.chain.from_iterable(items))
            kinds = set(map(type, items))
        if len(kinds) != 1 or not (dtype := _NUMBER_DTYPES.get(kinds.pop())):
            return None
        try:
            flat = np.fromiter(items, dtype, len(items))
        except OverflowError:
            return None
        self._add_ragged(shapes, flat.itemsize, lambda into: np.copyto(into, flat.view(np.uint8)))
        return ragged(list, flat.dtype, len(shapes[0]))

    def _objects(self, values: Sequence[Any]) -> Schema:
        kinds = set(map(type, values))
        if kinds == {str}:
            encoding, rows = "text", [text.encode(errors="surrogatepass") for text in values]
        elif kinds == {bytes}:
            encoding, rows = "bytes", list(values)
        else:
            encoding, rows = "pickle", [self._pickling.dumps(value) for value in values]
        lengths = list(map(len, rows))
        self.widths.append(lengths)
        self._writers.append((sum(lengths), partial(_write_bytes, rows)))
        return objects(encoding)


def column_sizes(rows: int, widths: list[int | list[int]]) -> list[int]:
    return [width * rows if isinstance(width, int) else sum(width) for width in widths]


def _write_arrays(arrays: Sequence[Any], into: _Bytes) -> None:
    dtype, shape = arrays[0].dtype, arrays[0].shape
    if _is_bulk(arrays, into) and all(array.flags.c_contiguous for array in arrays):
        copy_rows([np.frombuffer(array, np.uint8) for array in arrays], into)
    elif shape:
        np.concatenate(arrays, out=into.view(dtype).reshape(-1, *shape[1:]))
    else:
        into.view(dtype)[:] = arrays


def _write_tensors(tensors: Sequence[Any], into: _Bytes) -> None:
    torch = sys.modules["torch"]
    if _is_bulk(tensors, into) and all(
        tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()) for tensor in tensors
    ):
        copy_rows([tensor.view(-1).view(torch.uint8).numpy() for tensor in tensors], into)
    else:
        rows = tensor_over(into, tensors[0].dtype, (len(tensors), *tensors[0].shape))
        torch.stack(tensors, out=rows)


def _write_rows(tensors: Sequence[Unwritten], into: _Bytes) -> None:
    for tensor, row in zip(tensors, into.reshape(len(tensors), -1), strict=True):
        tensor.write(row, len(into))


def _is_bulk(rows: Sequence[Any], into: _Bytes) -> bool:
    """Whether the rows are large enough to gain from `copy_rows`, which bypasses the CPU's cache
    but costs a little Python for each row."""
    return len(into) >= max(BULK_BYTES, len(rows) * _LARGE_ROW_BYTES)


def _write_ragged_arrays(arrays: Sequence[Any], into: _Bytes) -> None:
    np.concatenate(arrays, axis=None, out=into.view(arrays[0].dtype))


def _write_ragged_tensors(tensors: Sequence[Any], into: _Bytes) -> None:
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensor_over(into, tensors[0].dtype, (sum(sizes),))
    for part, tensor in zip(flat.split(sizes), tensors, strict=True):
        part.view(tensor.shape).copy_(tensor)


def _write_bytes(rows: list[bytes], into: _Bytes) -> None:
    rest = into.data
    for row in rows:
        rest[: len(row)] = row
        rest = rest[len(row) :]
