"""Reads gathered columns, as samples or as a collated batch. Nothing is copied again."""

import itertools
from typing import Any

import numpy as np

from potluck._messages import Piece
from potluck._native import Memory
from potluck._samples.output import Output
from potluck._samples.pickling import loads, tensor_over
from potluck._samples.schema import Arrays, Fields, Numbers, Objects, Schema, Tensors, load_schema


def samples_of(pieces: list[Piece], plain_only: bool) -> list[Any]:
    """The samples, as the dataset returned them."""
    readers = [_Columns(piece, plain_only) for piece in pieces]
    return [sample for columns in readers for sample in columns.samples(columns.schema)]


def batch_of(pieces: list[Piece], output: Output, plain_only: bool) -> Any:
    """What default collation makes of the samples."""
    if len(pieces) != 1:
        return output.collate(samples_of(pieces, plain_only))
    columns = _Columns(pieces[0], plain_only)
    return columns.batch(columns.schema, output, list)


def sample_of(pieces: list[Piece], output: Output, plain_only: bool) -> Any:
    """What `batch_size=None` makes of the one sample."""
    columns = _Columns(pieces[0], plain_only)
    return columns.sample(columns.schema, output)


class _Columns:
    """Hands out one piece's columns as a walk of its schema comes to their leaves."""

    def __init__(self, piece: Piece, plain_only: bool) -> None:
        self.schema = load_schema(piece.schema, plain_only)
        self._rows, self._plain_only = piece.rows, plain_only
        self._columns = zip(piece.columns, piece.lengths, strict=True)

    def samples(self, schema: Schema) -> list[Any]:
        rows = self._rows
        if isinstance(schema, Fields):
            children = list(map(self.samples, schema.children))
            by_row = zip(*children, strict=True) if children else itertools.repeat((), rows)
            return [_build(schema, schema.cls, values) for values in by_row]
        if isinstance(schema, Objects):
            return self._objects(schema)
        stacked = _stacked(schema, rows, next(self._columns)[0])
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
        if isinstance(schema, Objects):
            return output.collate(sequence(self._objects(schema)))
        memory = next(self._columns)[0]
        return output.adopt(_stacked(schema, self._rows, memory), memory.lender)

    def sample(self, schema: Schema, output: Output) -> Any:
        if isinstance(schema, Fields):
            children = [self.sample(child, output) for child in schema.children]
            return _build(schema, list if schema.cls is tuple else schema.cls, children)
        if isinstance(schema, Arrays):
            memory = next(self._columns)[0]
            return output.adopt(_stacked(schema, 1, memory)[0, ...], memory.lender)
        return output.convert(self.samples(schema)[0])

    def _objects(self, schema: Objects) -> list[Any]:
        memory, lengths = next(self._columns)
        data = np.asarray(memory).data
        edges = itertools.pairwise(itertools.accumulate(lengths or (), initial=0))
        if schema.are_texts:
            return [str(data[start:end], errors="surrogatepass") for start, end in edges]
        return [loads(data[start:end], self._plain_only) for start, end in edges]


def _build(schema: Fields, cls: type, values: Any) -> Any:
    if schema.keys is not None:
        return cls(zip(schema.keys, values, strict=True))
    return cls(values) if cls in (tuple, list) else cls(*values)


def _stacked(schema: Tensors | Arrays | Numbers, rows: int, memory: Memory) -> Any:
    data = np.asarray(memory)
    if isinstance(schema, Tensors):
        pinned = memory.lender
        flat = data if pinned is None else pinned[: len(data)]
        return tensor_over(flat, schema.dtype, (rows, *schema.shape))
    shape = schema.shape if isinstance(schema, Arrays) else ()
    return np.ndarray((rows, *shape), schema.dtype, data)
