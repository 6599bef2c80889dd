"""The adapter for Lightning's Trainer and Fabric. They shard a loader by building it again."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from potluck._frameworks.adapter import Adapter, Loader
from potluck._frameworks.callers import frames_from, module_of, outer_frames
from potluck._frameworks.ranks import gathered

_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


def is_lightning(frame: FrameType) -> bool:
    return module_of(frame).startswith(_PACKAGES)


def rebuilt_loader() -> object:
    """The loader that Lightning is now building again with a sampler of its own, if any."""
    for frame in filter(is_lightning, outer_frames()):
        if "orig_object" in frame.f_code.co_varnames:
            return frame.f_locals["orig_object"]
    return None


class Lightning(Adapter):
    """Serves a single call of Lightning's, whose frames hold the objects that it needs."""

    def __init__(self, caller: FrameType) -> None:
        self._frames = list(itertools.takewhile(is_lightning, frames_from(caller)))

    def iterate(self, loader: Loader) -> Iterator[Any]:
        """After a resume the samplers have a wrong epoch, and would repeat the first shuffle.

        The Trainer sets the epoch only after its first `iter()`, and Fabric counts from 0 again.
        """
        position, caller = loader._describe_position(), self._frames[0]
        has_wrong_epoch = position.is_loaded
        if module_of(caller).endswith("fabric.wrappers"):
            wrapper = caller.f_locals["self"]
            has_wrong_epoch = wrapper._num_iter_calls <= position.epoch
            wrapper._num_iter_calls = max(wrapper._num_iter_calls, position.epoch + 1)
        if has_wrong_epoch:
            loader.set_epoch(position.epoch)
        return loader._next_pass()

    def reading_ahead(self) -> Callable[[], bool] | None:
        """The Trainer reads ahead if its loaders have no length, which it knows after `iter()`."""
        for frame in self._frames:
            if type(found := frame.f_locals.get("self")).__name__ == "_PrefetchDataFetcher":
                fetcher = weakref.ref(found)
                return lambda: getattr(fetcher(), "length", 0) is None
        return None

    def state_dict(self, loader: Loader) -> dict[str, Any]:
        """Lightning asks every rank but stores only the first's answer, so that has all states."""
        return gathered(loader._save_state(is_pass_over=self._has_ended_epoch()))

    def _has_ended_epoch(self) -> bool:
        """Whether the Trainer will read no more of this pass, as after `limit_train_batches`."""
        for frame in self._frames:
            if module_of(frame).endswith(".loops.fit_loop"):
                return bool(frame.f_locals["self"].epoch_loop._num_ready_batches_reached())
        return False
