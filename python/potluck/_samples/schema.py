"""What the columns of a block mean: a tree with one leaf for each column."""

from typing import Any, NamedTuple, TypeAlias


class Tensors(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]
    cls: type


class Arrays(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class Numbers(NamedTuple):
    dtype: str
    is_python: bool


class Objects(NamedTuple):
    """Anything else, pickled row by row."""


class Fields(NamedTuple):
    """A tuple, named tuple or list, or with `keys` a dict."""

    cls: type
    keys: tuple[Any, ...] | None
    children: tuple[Any, ...]


Schema: TypeAlias = Tensors | Arrays | Numbers | Objects | Fields
