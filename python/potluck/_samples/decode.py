"""Reads gathered columns, as samples or as a collated batch. Nothing is copied again."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck._native import Memory
from potluck._samples.output import Output
from potluck._samples.pickling import Pickling, cut_gradient, permuted, tensor_dtype, tensor_over
from potluck._samples.schema import (
    Arrays,
    Fields,
    Numbers,
    Objects,
    Permuted,
    Ragged,
    Schema,
    Tensors,
    load_schema,
)
from potluck._support.messages import Piece


class Columns:
    """Hands out one piece's columns as a walk of its schema comes to their leaves."""

    def __init__(self, piece: Piece, pickling: Pickling) -> None:
        self.schema = load_schema(piece.schema, pickling)
        self._rows, self._pickling = piece.rows, pickling
        self._columns = zip(piece.columns, piece.lengths, strict=True)

    def samples(self, schema: Schema) -> list[Any]:
        rows = self._rows
        if isinstance(schema, Fields):
            children = list(map(self.samples, schema.children))
            by_row = zip(*children, strict=True) if children else itertools.repeat((), rows)
            return [_build(schema, schema.cls, values) for values in by_row]
        if isinstance(schema, Objects):
            return self._objects(schema)
        if isinstance(schema, Ragged):
            return self._ragged(schema)
        if isinstance(schema, Permuted):
            return [permuted(value, schema.axes) for value in self.samples(schema.children[0])]
        memory = next(self._columns)[0]
        is_whole = rows == 1 and isinstance(schema, Tensors)
        stacked = _stacked(schema, rows, _whole(memory) if is_whole else _divisible(memory))
        if isinstance(schema, Numbers):
            return list(stacked.tolist() if schema.is_python else stacked)
        if isinstance(schema, Tensors) and type(stacked) is not schema.cls:
            return [stacked[row].as_subclass(schema.cls) for row in range(rows)]
        return [stacked[row, ...] for row in range(rows)]

    def batch(self, schema: Schema, output: Output, sequence: type) -> Any:
        """`sequence` is what torch collects strings in at this place."""
        if isinstance(schema, Fields):
            sequence = tuple if schema.keys is None else list
            children = [self.batch(child, output, sequence) for child in schema.children]
            return _build(schema, list if schema.cls is tuple else schema.cls, children)
        if isinstance(schema, Objects | Ragged | Permuted):
            return collated(output, sequence(self.samples(schema)))
        memory = next(self._columns)[0]
        return output.adopt(_stacked(schema, self._rows, _whole(memory)), memory.lender)

    def sample(self, schema: Schema, output: Output) -> Any:
        if isinstance(schema, Fields):
            children = [self.sample(child, output) for child in schema.children]
            return _build(schema, list if schema.cls is tuple else schema.cls, children)
        if isinstance(schema, Arrays):
            memory = next(self._columns)[0]
            array = np.ndarray(schema.shape, schema.dtype, np.asarray(memory))
            return output.adopt(array, memory.lender)
        return output.convert(self.samples(schema)[0])

    def _ragged(self, schema: Ragged) -> list[Any]:
        sides = np.ndarray((self._rows, schema.ndim), "<u4", np.asarray(next(self._columns)[0]))
        data, shapes, cls = _divisible(next(self._columns)[0]), sides.tolist(), schema.cls
        ends = list(itertools.accumulate(map(math.prod, shapes)))
        if cls is None or cls is list:
            flat: Any = np.ndarray(ends[-1], schema.dtype, data)
        else:
            flat = tensor_over(data, tensor_dtype(schema.dtype), (ends[-1],))
        spans = zip([0, *ends], ends, shapes, strict=False)
        rows = [flat[start:end].reshape(shape) for start, end, shape in spans]
        if cls is list:
            return [row.tolist() for row in rows]
        return rows if cls in (None, type(flat)) else [row.as_subclass(cls) for row in rows]

    def _objects(self, schema: Objects) -> list[Any]:
        memory, lengths = next(self._columns)
        data = np.asarray(memory).data
        edges = itertools.pairwise(itertools.accumulate(lengths or (), initial=0))
        if schema.encoding == "bytes":
            return [bytes(data[start:end]) for start, end in edges]
        if schema.encoding == "text":
            return [str(data[start:end], errors="surrogatepass") for start, end in edges]
        return [self._pickling.loads(data[start:end]) for start, end in edges]


def _build(schema: Fields, cls: type, values: Any) -> Any:
    if schema.keys is not None:
        return cls(zip(schema.keys, values, strict=True))
    return cls(values) if cls in (tuple, list) else cls(*values)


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


def _stacked(schema: Tensors | Arrays | Numbers, rows: int, data: Any) -> Any:
    if isinstance(schema, Tensors):
        return tensor_over(data, schema.dtype, (rows, *schema.shape))
    shape = schema.shape if isinstance(schema, Arrays) else ()
    return np.ndarray((rows, *shape), schema.dtype, np.asarray(data))
