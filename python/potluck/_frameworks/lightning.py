"""Lightning's Trainer and Fabric. They shard a loader by rebuilding it, which needs no help."""

import weakref
from collections.abc import Callable, Iterator
from types import FrameType

from potluck._frameworks.callers import module_of

_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


def is_calling(caller: FrameType) -> bool:
    return module_of(caller).startswith(_PACKAGES)


def _own_frames(caller: FrameType) -> Iterator[FrameType]:
    """The caller and its callers, for as long as they are Lightning's."""
    frame: FrameType | None = caller
    while frame and is_calling(frame):
        yield frame
        frame = frame.f_back


def has_ended_epoch(caller: FrameType) -> bool:
    """Whether the Trainer that is saving is done with the pass, as by `limit_train_batches`."""
    for frame in _own_frames(caller):
        if module_of(frame).endswith(".loops.fit_loop"):
            return bool(frame.f_locals["self"].epoch_loop._num_ready_batches_reached())
    return False


def reading_ahead(caller: FrameType) -> Callable[[], bool] | None:
    """Tells whether the Trainer holds each batch back until it has the next one.

    It does so to find the last batch if its loaders have no length, which it knows after `iter()`.
    """
    for frame in _own_frames(caller):
        if type(found := frame.f_locals.get("self")).__name__ == "_PrefetchDataFetcher":
            fetcher = weakref.ref(found)
            return lambda: getattr(fetcher(), "length", 0) is None
    return None


def rebuilt_from(caller: FrameType) -> object:
    """The loader that Lightning is building again with a sampler of its own, if it is."""
    frame: FrameType | None = caller
    while frame and not (is_calling(frame) and "orig_object" in frame.f_code.co_varnames):
        frame = frame.f_back
    return frame and frame.f_locals["orig_object"]


def catch_up(caller: FrameType, number: int, is_resumed: bool) -> bool:
    """Whether the samplers have a wrong epoch after a resume, and would repeat the first shuffle.

    The Trainer sets the epoch only after its first `iter()`, and Fabric counts from 0 again.
    """
    if not module_of(caller).endswith("fabric.wrappers"):
        return is_resumed and is_calling(caller)
    wrapper = caller.f_locals["self"]
    is_behind: bool = wrapper._num_iter_calls <= number
    wrapper._num_iter_calls = max(wrapper._num_iter_calls, number + 1)
    return is_behind
