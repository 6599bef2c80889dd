"""Lightning's Trainer and Fabric. They shard a loader by rebuilding it, which needs no help."""

from types import FrameType
from typing import Any

from potluck._frameworks.callers import module_of

_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


def is_calling(caller: FrameType) -> bool:
    return module_of(caller).startswith(_PACKAGES)


def has_ended_epoch(caller: FrameType) -> bool:
    """Whether the Trainer that is saving is done with the pass, as by `limit_train_batches`."""
    frame: FrameType | None = caller
    while frame and is_calling(frame):
        if module_of(frame).endswith(".loops.fit_loop"):
            return bool(frame.f_locals["self"].epoch_loop._num_ready_batches_reached())
        frame = frame.f_back
    return False


def before_pass(loader: Any, caller: FrameType, number: int) -> None:
    # `seed_everything(workers=True)` adds a function that holds the rank, which would give each
    # rank a feed of its own. A feed seeds its workers anyway.
    setup = getattr(loader.worker_init_fn, "func", None)
    if loader.share and getattr(setup, "__name__", None) == "pl_worker_init_function":
        loader.worker_init_fn = None
    # Fabric counts epochs from 0 again after a resume, and would repeat the first shuffles.
    if module_of(caller).endswith("fabric.wrappers"):
        wrapper = caller.f_locals["self"]
        if wrapper._num_iter_calls <= number:
            wrapper._num_iter_calls = number + 1
            loader.set_epoch(number)
