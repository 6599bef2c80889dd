"""The identity of a dataset that is stable across releases, which stored states and records hold.

A dataset's only other identity is its exact fingerprint. That changes with any edit to the code and
any upgrade, and a checkpoint must outlive both. So this covers only what decides which sample an
index is, and its values must never change.
"""

import hashlib
import numbers
import os
import re
from collections.abc import Iterator
from typing import Any

_SAMPLED_ENTRIES = 16
_MAX_DEPTH = 4
# Numbers that differ between two runs over the same data.
_PER_RUN = re.compile(r"^_|epoch|rank|world|seed|pid|time")


def identify(dataset: Any, vouched: str | None) -> dict[str, Any]:
    length = _length(dataset)
    contents = "\n".join(_traits(dataset, _MAX_DEPTH)).encode(errors="backslashreplace")
    return {
        "class": type(dataset).__name__,
        "length": length,
        "contents": hashlib.sha256(contents).hexdigest()[:16],
        "fingerprint": vouched,
    }


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:
        return None


def _is_table(value: Any) -> bool:
    is_array = type(value).__name__ in ("ndarray", "Tensor") and value.ndim > 0
    return is_array or type(value) in (list, tuple, range)


def _traits(dataset: Any, depth: int) -> Iterator[str]:
    """Its public numbers, and a few entries of each table that has one entry per sample."""
    length = _length(dataset)
    attributes = {"": dataset} if _is_table(dataset) else getattr(dataset, "__dict__", {})
    for name, held in sorted(attributes.items()):
        if isinstance(held, int | float) and not _PER_RUN.search(name):
            yield f"{name}={held}"
        elif name == "tensors" and _is_table(held):
            for tensor in filter(_is_table, held):
                yield from _entries(tensor)
        elif name in ("dataset", "datasets") and depth:
            for inner in held if name == "datasets" and _is_table(held) else [held]:
                yield f"{type(inner).__name__} of {_length(inner)}"
                yield from _traits(inner, depth - 1)
        elif _is_table(held) and _length(held) == length:
            yield from _entries(held)


def _entries(table: Any) -> Iterator[str]:
    for step in range(_SAMPLED_ENTRIES * bool(_length(table))):
        try:
            yield _plain(table[step * (len(table) - 1) // (_SAMPLED_ENTRIES - 1)], _MAX_DEPTH)
        except (RuntimeError, TypeError):
            # Some kinds of tensor, such as compressed, nested or meta ones, cannot be read so.
            yield ""


def _plain(value: Any, depth: int) -> str:
    if isinstance(value, str | os.PathLike):
        # Without the folder, so that data may move.
        return os.path.basename(value)[:200]
    if isinstance(value, numbers.Real):
        return str(float(value))
    if (
        type(value).__name__ in ("ndarray", "Tensor")
        and depth
        and not getattr(value, "is_sparse", False)
    ):
        flat = value.reshape(-1)
        return _plain(flat[:: len(flat) // _SAMPLED_ENTRIES + 1].tolist(), depth - 1)
    if isinstance(value, list | tuple | dict) and depth:
        items = list(value.values()) if isinstance(value, dict) else value
        return ",".join(_plain(item, depth - 1) for item in items[:_SAMPLED_ENTRIES])
    return ""
