"""Reads gathered columns, as samples or as a collated batch. Nothing is copied again."""

import functools
import itertools
import pickle
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from potluck._native import Memory
from potluck._samples.output import Output
from potluck._samples.pickling import tensor_over
from potluck._samples.schema import Arrays, Fields, Numbers, Objects, Schema, Tensors

_Column: TypeAlias = tuple[Memory, list[int] | None]
Piece: TypeAlias = tuple[bytes, int, list[_Column]]
"""A pickled schema, a number of rows, and their columns."""

_load_schema = functools.lru_cache(maxsize=64)(pickle.loads)


def samples_of(pieces: list[Piece]) -> list[Any]:
    """The samples, as the dataset returned them."""
    return [
        sample
        for schema, rows, columns in pieces
        for sample in _samples(_load_schema(schema), rows, iter(columns))
    ]


def batch_of(pieces: list[Piece], output: Output) -> Any:
    """What default collation makes of the samples."""
    if len(pieces) != 1:
        return output.collate(samples_of(pieces))
    schema, rows, columns = pieces[0]
    return _batch(_load_schema(schema), rows, iter(columns), output, list)


def _samples(schema: Schema, rows: int, columns: Iterator[_Column]) -> list[Any]:
    if isinstance(schema, Fields):
        children = [_samples(child, rows, columns) for child in schema.children]
        by_row = zip(*children, strict=True) if children else itertools.repeat((), rows)
        return [_build(schema, schema.cls, values) for values in by_row]
    if isinstance(schema, Objects):
        return _unpickle(*next(columns))
    stacked = _stacked(schema, rows, next(columns)[0])
    if isinstance(schema, Numbers):
        return list(stacked.tolist() if schema.is_python else stacked)
    if isinstance(schema, Tensors) and type(stacked) is not schema.cls:
        return [stacked[row].as_subclass(schema.cls) for row in range(rows)]
    return [stacked[row, ...] for row in range(rows)]


def _batch(
    schema: Schema, rows: int, columns: Iterator[_Column], output: Output, sequence: type
) -> Any:
    """`sequence` is what torch collects strings in at this place."""
    if isinstance(schema, Fields):
        sequence = tuple if schema.keys is None else list
        children = [_batch(child, rows, columns, output, sequence) for child in schema.children]
        return _build(schema, list if schema.cls is tuple else schema.cls, children)
    if isinstance(schema, Objects):
        return output.collate(sequence(_unpickle(*next(columns))))
    memory = next(columns)[0]
    return output.adopt(_stacked(schema, rows, memory), memory.lender)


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
    return data.view(schema.dtype).reshape(rows, *shape)


def _unpickle(memory: Memory, lengths: list[int] | None) -> list[Any]:
    data = np.asarray(memory).data
    edges = itertools.accumulate(lengths or (), initial=0)
    return [pickle.loads(data[start:end]) for start, end in itertools.pairwise(edges)]
