"""Reads columns, as samples or as a collated batch. Nothing is copied again.

A schema is turned into a tree of readers once. Each leaf then takes its columns from an iterator
that all the leaves share.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from potluck._native import Memory, Schema, load_schema
from potluck._samples.output import Output
from potluck._samples.pickling import Pickling, cut_gradient, permuted, tensor_dtype, tensor_over
from potluck._samples.schema import class_name

Columns: TypeAlias = Iterator[tuple[Memory, list[int] | None]]
"""Each column's memory, and the length of each row if those differ."""

# The numbers of these classes are read with NumPy. Any other class of a leaf is one of tensors.
_READ_WITH_NUMPY = {class_name(it): it for it in (np.ndarray, np.generic, list, bool, int, float)}


@functools.lru_cache(maxsize=1024)
def reader_of(schema: bytes, pickling: Pickling) -> "Reader":
    return _reader(load_schema(schema), pickling)


def _reader(schema: Schema, pickling: Pickling) -> "Reader":
    if isinstance(schema, Schema.Dense):
        return (_Dense if schema.axes is None else _Permuted)(schema, pickling)
    if isinstance(schema, Schema.Ragged):
        return _Ragged(schema, pickling)
    if isinstance(schema, Schema.Objects):
        return _Objects(schema, pickling)
    assert isinstance(schema, Schema.Fields)
    return Fields(schema, pickling)


class Reader:
    def samples(self, rows: int, columns: Columns) -> list[Any]:
        """The value of each row, as the dataset returned it."""
        raise NotImplementedError

    def batch(self, rows: int, columns: Columns, output: Output, sequence: type) -> Any:
        """What default collation makes of the rows. It collects strings in a `sequence` here."""
        return collated(output, sequence(self.samples(rows, columns)))

    def sample(self, columns: Columns, output: Output) -> Any:
        """What `batch_size=None` makes of the one row."""
        return output.convert(self.samples(1, columns)[0])

    def stacked(self, rows: int, buffers: Iterator[Any]) -> Any:
        """One array or tensor for each column, in containers of the original classes."""
        raise NotImplementedError


class Fields(Reader):
    def __init__(self, schema: Schema.Fields, pickling: Pickling) -> None:
        self._children = [_reader(child, pickling) for child in schema.children]
        self._keys = None if schema.keys is None else json.loads(schema.keys)
        self.cls = pickling.find_class(*schema.cls.split(":"))
        self._collated_cls = list if self.cls is tuple else self.cls

    def samples(self, rows: int, columns: Columns) -> list[Any]:
        children = [child.samples(rows, columns) for child in self._children]
        by_row = zip(*children, strict=True) if children else itertools.repeat((), rows)
        return [self._build(self.cls, values) for values in by_row]

    def batch(self, rows: int, columns: Columns, output: Output, sequence: type) -> Any:
        sequence = tuple if self._keys is None else list
        children = [child.batch(rows, columns, output, sequence) for child in self._children]
        return self._build(self._collated_cls, children)

    def sample(self, columns: Columns, output: Output) -> Any:
        children = [child.sample(columns, output) for child in self._children]
        return self._build(self._collated_cls, children)

    def stacked(self, rows: int, buffers: Iterator[Any]) -> Any:
        return self._build(self.cls, [child.stacked(rows, buffers) for child in self._children])

    def _build(self, cls: type, values: Any) -> Any:
        if self._keys is not None:
            return cls(zip(self._keys, values, strict=True))
        return cls(values) if cls in (tuple, list) else cls(*values)


class _Numeric(Reader):
    def __init__(self, schema: Schema.Dense | Schema.Ragged, pickling: Pickling) -> None:
        self._is_tensor = schema.cls not in _READ_WITH_NUMPY
        # The dtype comes first, because finding it imports torch and finding the class may not.
        self._dtype = (tensor_dtype if self._is_tensor else np.dtype)(schema.dtype)
        self._cls = _READ_WITH_NUMPY.get(schema.cls) or pickling.find_class(*schema.cls.split(":"))

    def _over(self, data: Any, shape: tuple[int, ...]) -> Any:
        if self._is_tensor:
            return tensor_over(data, self._dtype, shape)
        return np.ndarray(shape, self._dtype, np.asarray(data))

    def _as_own_class(self, rows: list[Any]) -> list[Any]:
        """Rows are made as plain tensors, but may have been of a subclass."""
        is_subclass = self._is_tensor and type(rows[0]) is not self._cls
        return [row.as_subclass(self._cls) for row in rows] if is_subclass else rows


class _Dense(_Numeric):
    def __init__(self, schema: Schema.Dense, pickling: Pickling) -> None:
        super().__init__(schema, pickling)
        self._shape = tuple(schema.shape)

    def samples(self, rows: int, columns: Columns) -> list[Any]:
        memory = next(columns)[0]
        data = _whole(memory) if rows == 1 and self._is_tensor else _divisible(memory)
        stacked = self._over(data, (rows, *self._shape))
        if self._is_tensor or self._cls is np.ndarray:
            return self._as_own_class([stacked[row, ...] for row in range(rows)])
        return list(stacked if self._cls is np.generic else stacked.tolist())

    def batch(self, rows: int, columns: Columns, output: Output, sequence: type) -> Any:
        memory = next(columns)[0]
        return output.adopt(self._over(_whole(memory), (rows, *self._shape)), memory.lender)

    def sample(self, columns: Columns, output: Output) -> Any:
        if self._cls is not np.ndarray:
            return super().sample(columns, output)
        memory = next(columns)[0]
        return output.adopt(self._over(memory, self._shape), memory.lender)

    def stacked(self, rows: int, buffers: Iterator[Any]) -> Any:
        if self._is_tensor:
            return tensor_over(next(buffers), self._dtype, (rows, *self._shape))
        return np.ndarray((rows, *self._shape), self._dtype, next(buffers))


class _Permuted(Reader):
    def __init__(self, schema: Schema.Dense, pickling: Pickling) -> None:
        self._in_memory_order, self._axes = _Dense(schema, pickling), tuple(schema.axes or ())

    def samples(self, rows: int, columns: Columns) -> list[Any]:
        return [permuted(row, self._axes) for row in self._in_memory_order.samples(rows, columns)]


class _Ragged(_Numeric):
    def __init__(self, schema: Schema.Ragged, pickling: Pickling) -> None:
        super().__init__(schema, pickling)
        self._ndim = schema.ndim

    def samples(self, rows: int, columns: Columns) -> list[Any]:
        shapes = np.ndarray((rows, self._ndim), "<u4", np.asarray(next(columns)[0])).tolist()
        ends = list(itertools.accumulate(map(math.prod, shapes)))
        flat = self._over(_divisible(next(columns)[0]), (ends[-1],))
        spans = zip([0, *ends], ends, shapes, strict=False)
        values = [flat[start:end].reshape(shape) for start, end, shape in spans]
        return [it.tolist() for it in values] if self._cls is list else self._as_own_class(values)


class _Objects(Reader):
    def __init__(self, schema: Schema.Objects, pickling: Pickling) -> None:
        decoders: dict[str, Callable[[memoryview], Any]] = {
            "bytes": bytes,
            "text": functools.partial(str, errors="surrogatepass"),
            "pickle": pickling.loads,
        }
        self._decode = decoders[schema.encoding]

    def samples(self, rows: int, columns: Columns) -> list[Any]:
        memory, lengths = next(columns)
        data = np.asarray(memory).data
        edges = itertools.pairwise(itertools.accumulate(lengths or (), initial=0))
        return [self._decode(data[start:end]) for start, end in edges]


def collated(output: Output, samples: Any) -> Any:
    batch = output.collate(samples)
    if getattr(batch, "requires_grad", False):
        raise cut_gradient()
    return batch


def _whole(memory: Memory) -> NDArray[np.uint8] | Any:
    """A column's bytes. Pinned ones are viewed through their tensor, so that torch tracks them."""
    data = np.asarray(memory)
    return data if memory.lender is None else memory.lender[: len(data)]


def _divisible(memory: Memory) -> NDArray[np.uint8]:
    """A column's bytes, for views that do not start at its start, or are not tensors.

    torch would not see that a copy to a device still reads such a view of pinned memory, and might
    reuse the memory meanwhile. So these get ordinary memory, and are pinned anew with the batch.
    """
    data = np.asarray(memory)
    return data if memory.lender is None else data.copy()
