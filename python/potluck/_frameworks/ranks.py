"""The states of all ranks of a job."""

import sys
from collections.abc import Mapping
from typing import Any

from potluck.errors import InvalidArgument


def _place() -> tuple[int, int]:
    """This process's rank and world size in torch's default group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def gathered(own: dict[str, Any]) -> dict[str, Any]:
    """A collective: every rank must call it."""
    states = [own] * _place()[1]
    if len(states) == 1:
        return own
    sys.modules["torch.distributed"].all_gather_object(states, own)
    return {"ranks": states}


def narrowed(stored: Any) -> Any:
    """Pick by process where the states name no shards, as with a stream or a batch sampler."""
    states = stored.get("ranks") if isinstance(stored, Mapping) else stored
    if not isinstance(states, list | tuple) or not all(isinstance(s, Mapping) for s in states):
        return stored
    if len(states) < 2 or any(state.get("world_size") != 1 for state in states):
        return stored
    rank, world_size = _place()
    if len(states) == world_size:
        return states[rank]
    if any(state.get("progress") for state in states):
        raise InvalidArgument(
            f"the states are those of {len(states)} processes, and this job has {world_size}. A "
            "pass can change its world size only under order='any' or a plain DistributedSampler"
        )
    return stored
