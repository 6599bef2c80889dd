"""Lightning's Trainer and Fabric. They shard a loader by rebuilding it, which needs no help."""

from types import FrameType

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


def is_worker_seeder(worker_init_fn: object) -> bool:
    """Whether this is the function that `seed_everything(workers=True)` adds to a loader."""
    name = getattr(getattr(worker_init_fn, "func", None), "__name__", None)
    return name == "pl_worker_init_function"


def catch_up(caller: FrameType, number: int) -> bool:
    """Fabric counts epochs from 0 again after a resume, and would repeat the first shuffles.

    Returns whether its count was behind, and so has given the samplers a wrong epoch.
    """
    if not module_of(caller).endswith("fabric.wrappers"):
        return False
    wrapper = caller.f_locals["self"]
    is_behind: bool = wrapper._num_iter_calls <= number
    wrapper._num_iter_calls = max(wrapper._num_iter_calls, number + 1)
    return is_behind
