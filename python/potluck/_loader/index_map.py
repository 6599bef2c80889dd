"""Looks through subsets to the base dataset, so that folds and splits share what they overlap in.

A *slot* is an index into the loader's own dataset, or into a `SubsetRandomSampler`'s list. An index
map says which sample of the base is in each slot: in `Subset(base, [7, 3])`, slot 0 holds sample 7.
"""

import copy
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck import _native
from potluck._loader import base
from potluck._loader.indices import MAX_SHUFFLED, Indices
from potluck._support.loaded import is_instance

Integers = NDArray[np.int64]
_MAX_WRAPPERS = 4


class IndexMap:
    """Translates between slots, the base's indices, and what the hub calls them.

    The hub keeps sets, so a sample that is in a second slot gets the *id* `index + length` there.
    Messages name an id by its *rank* among the trainer's sorted ids, which keeps bitmaps small.
    """

    def __init__(self, keys: Integers, length: int) -> None:
        self.keys: Indices = keys.astype(np.uint32)
        """For each slot, the index in the base."""
        by_key = np.argsort(keys, kind="stable")
        rising = keys[by_key]
        ids = rising + length * (np.arange(len(keys)) - np.searchsorted(rising, rising))
        by_id = np.argsort(ids, kind="stable")
        self.fits = int(ids.max(initial=0)) < MAX_SHUFFLED
        self.length, self.digest = length, _native.digest_array(self.keys.view(np.uint8))
        self.ids: Indices = ids[by_id].astype(np.uint32)
        self.slots: Indices = by_key[by_id].astype(np.uint32)
        """For each rank, the slot."""
        self.ranks: Indices = np.empty_like(self.slots)
        self.ranks[self.slots] = np.arange(len(keys), dtype=np.uint32)

    @classmethod
    def of(cls, keys: Integers, length: int, known: "IndexMap | None") -> "IndexMap":
        if known and known.length == length and np.array_equal(known.keys, keys):
            return known
        return cls(keys, length)


def places_in(dataset: Any, indices: Any) -> Integers | None:
    """The indices as an array, if each is an integer that counts from the dataset's start."""
    length = base.length_of(dataset)
    try:
        array = np.asarray(indices)
    except (TypeError, ValueError, RuntimeError):
        return None
    if length is None or array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        return None
    is_within = not array.size or (array.min() >= 0 and array.max() < min(length, MAX_SHUFFLED))
    return array.astype(np.int64) if is_within else None


def peel(dataset: Any) -> tuple[Any, Integers] | None:
    """The dataset under one subset, and the subset's indices in it."""
    if _is_plain(dataset, "torch.utils.data", "Subset"):
        inner, indices = dataset.dataset, dataset.indices
    elif _is_plain(dataset, "datasets", "Dataset") and dataset._indices is not None:
        inner, indices = copy.copy(dataset), dataset._indices.column(0).to_numpy()
        inner._indices = None
    else:
        return None
    places = places_in(inner, indices)
    return None if places is None else (inner, places)


def _is_plain(dataset: Any, module: str, name: str) -> bool:
    """Whether it is of that class, and fetches as that class does."""
    stock = getattr(sys.modules.get(module), name, None)
    return (
        isinstance(stock, type)
        and isinstance(dataset, stock)
        and all(
            getattr(type(dataset), method, None) is getattr(stock, method, None)
            and method not in vars(dataset)
            for method in ("__getitem__", "__getitems__", "_getitem")
        )
    )


def held_indices(dataset: Any, depth: int = _MAX_WRAPPERS) -> list[Any]:
    """The indices of all subsets in a dataset. They stay in its fingerprint under `fingerprint=`,
    because two folds of one dataset would otherwise count as the same."""
    if is_instance(dataset, "datasets", "Dataset"):
        return [] if dataset._indices is None else [dataset._indices.column(0).to_numpy()]
    found = [dataset.indices] if is_instance(dataset, "torch.utils.data", "Subset") else []
    for name, held in getattr(dataset, "__dict__", {}).items() if depth else ():
        for inner in held if name == "datasets" and isinstance(held, list | tuple) else [held]:
            if hasattr(type(inner), "__getitem__") and hasattr(inner, "__dict__"):
                found += held_indices(inner, depth - 1)
    return found
