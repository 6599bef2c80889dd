"""What the columns of a block mean: a tree with one leaf for each field.

It is stored as JSON, which a gateway reads too, for its Arrow clients.
"""

import functools
import json
import pickle
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from potluck._samples.pickling import Pickling, tensor_dtype, tensor_dtype_name


class Tensors(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]
    cls: type


class Arrays(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Numbers(NamedTuple):
    dtype: np.dtype[Any]
    is_python: bool


class Ragged(NamedTuple):
    """Numbers whose shape varies, in two columns: the shape of each row, and then its values."""

    dtype: str
    ndim: int
    cls: type | None
    """`list`, a class of tensor, or None for NumPy's arrays."""


class Permuted(NamedTuple):
    """An array or a tensor whose axes lie in memory in another order, as in `channels_last`."""

    axes: tuple[int, ...]
    """Permuting the one child by these gives the value."""
    children: tuple[Any]


class Objects(NamedTuple):
    """Anything else, row by row."""

    encoding: Literal["text", "bytes", "pickle"]


class Fields(NamedTuple):
    """A tuple, named tuple or list, or with `keys` a dict."""

    cls: type
    keys: tuple[Any, ...] | None
    children: tuple[Any, ...]


Schema: TypeAlias = Tensors | Arrays | Numbers | Ragged | Permuted | Objects | Fields
_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (Tensors, Arrays, Numbers, Ragged, Permuted, Objects, Fields)
}


@functools.lru_cache(maxsize=64)
def dump_schema(schema: Schema) -> bytes:
    return json.dumps(_to_json(schema), separators=(",", ":")).encode()


@functools.lru_cache(maxsize=64)
def load_schema(data: bytes, pickling: Pickling) -> Schema:
    return _from_json(json.loads(data), pickling)


def _to_json(schema: Schema) -> dict[str, Any]:
    node = {"kind": type(schema).__name__, **schema._asdict()}
    if isinstance(schema, Tensors):
        node["dtype"] = tensor_dtype_name(schema.dtype)
    elif isinstance(schema, Arrays | Numbers):
        node["dtype"] = str(schema.dtype)
    elif isinstance(schema, Fields | Permuted):
        node["children"] = list(map(_to_json, schema.children))
    if cls := node.get("cls"):
        # Raises, as it does in torch, if another process could not find the class.
        pickle.dumps(cls)
        node["cls"] = cls.__module__.replace("__mp_main__", "__main__"), cls.__qualname__
    return node


def _from_json(node: dict[str, Any], pickling: Pickling) -> Schema:
    kind = _KINDS[node.pop("kind")]
    if "dtype" in node and kind is not Ragged:
        node["dtype"] = (tensor_dtype if kind is Tensors else np.dtype)(node["dtype"])
    if node.get("cls"):
        module, name = node["cls"]
        node["cls"] = pickling.find_class(module, name)
    if "children" in node:
        node["children"] = [_from_json(child, pickling) for child in node["children"]]
    schema: Schema = kind(**{k: tuple(v) if isinstance(v, list) else v for k, v in node.items()})
    return schema
