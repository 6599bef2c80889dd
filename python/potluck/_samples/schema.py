"""Describes columns in the terms of `Schema`, which the crate `potluck-schema` defines.

A worker describes every batch, and most are like the one before. So these functions remember their
results, and finding the names of a class and a dtype is paid for once.
"""

import functools
import json
import pickle
from collections.abc import Callable
from typing import Any, TypeVar, cast

from potluck import _native
from potluck._native import Schema
from potluck._samples.pickling import dtype_name

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _remembered(function: _Function) -> _Function:
    return cast(_Function, functools.lru_cache(maxsize=1024)(function))


dump_schema = _remembered(_native.dump_schema)


@_remembered
def dense(
    cls: type, dtype: Any, shape: tuple[int, ...], axes: tuple[int, ...] | None = None
) -> Schema:
    return Schema.Dense(class_name(cls), dtype_name(dtype), shape, axes)


@_remembered
def ragged(cls: type, dtype: Any, ndim: int) -> Schema:
    return Schema.Ragged(class_name(cls), dtype_name(dtype), ndim)


@_remembered
def objects(encoding: str) -> Schema:
    return Schema.Objects(encoding)


@_remembered
def fields(cls: type, keys: tuple[str | int, ...] | None, children: tuple[Schema, ...]) -> Schema:
    return Schema.Fields(class_name(cls), None if keys is None else json.dumps(keys), children)


def class_name(cls: type) -> str:
    # This raises, as it does under torch's loader, if another process could not find the class.
    pickle.dumps(cls)
    return f"{cls.__module__.replace('__mp_main__', '__main__')}:{cls.__qualname__}"
