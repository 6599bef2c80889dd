"""Lets a worker begin its iteration over a stream once more.

This cannot undo everything that a dataset may do. It need not, since the running digest then shows
that the rows are others.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from potluck._objects import origins
from potluck._objects.classes import lineage
from potluck._objects.trace import Trace
from potluck._workers.lane import storable
from potluck._workers.stateful import is_stateful

# Anything larger holds the samples, and is too costly to copy in every worker.
_MAX_OWNERS, _MAX_ITEMS, _MAX_ARRAY_BYTES = 256, 1 << 16, 1 << 20


class Beginning:
    """The generators, and the attributes of the dataset and of its parts, as they are now."""

    def __init__(self, dataset: Any, trace: Trace) -> None:
        generators = storable(trace.generators).values()
        self._undoings = [partial(it.set_state, it.get_state()) for it in generators]
        parts = (it for it in trace.values if it is dataset or _may_keep_a_place(it))
        for owner in itertools.islice(parts, _MAX_OWNERS):
            space = getattr(owner, "__dict__", None)
            # A stream may count in a dict, or shuffle its list of shards in place.
            values = [space, *space.values()] if type(space) is dict else []
            self._undoings += filter(None, map(_undoing, values))

    def restore(self) -> None:
        for undo in self._undoings:
            undo()


def _may_keep_a_place(value: object) -> bool:
    cls = type(value)
    is_stage = "webdataset.PipelineStage" in (names := lineage(cls))
    is_stream = "torch.IterableDataset" in names
    return is_stage or is_stream or is_stateful(value) or origins.is_users_class(cls)


def _undoing(value: Any) -> partial[Any] | None:
    """A function that puts back the present contents, if the value is a small container."""
    if type(value) in (dict, list) and len(value) <= _MAX_ITEMS:
        return partial(_refill, value, value.copy())
    if type(value) is np.ndarray and value.flags.owndata and value.flags.writeable:
        return partial(np.copyto, value, value.copy()) if value.nbytes <= _MAX_ARRAY_BYTES else None
    return None


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    fill: Callable[[Any], None] = container.update if type(container) is dict else container.extend
    fill(contents)
