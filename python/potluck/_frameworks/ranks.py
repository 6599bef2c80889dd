"""The ranks of a job: who they are, and their stored states."""

import os
import secrets
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from potluck._random.seeding import mix
from potluck.errors import InvalidArgument

_PROCESS_SALT = secrets.randbits(63)
# A launcher gives all ranks of a job the same values of these, before they have formed a group.
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "WORLD_SIZE")


class Rank(NamedTuple):
    job: int
    """A number that is the same in all ranks of this job, and in no other job."""
    number: int = 0
    world_size: int = 1


def own_rank() -> Rank:
    """This process's rank. It waits for no other, since a script may use a loader in only one."""
    number, world_size = _place()
    if world_size > 1:
        return Rank(_job_in_group(), number, world_size)
    announced = [os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE")]
    if all(map(str.isdecimal, announced)) and int(announced[1]) > 1:
        job = mix(*(os.environ.get(name, "") for name in _JOB_VARIABLES))
        return Rank(job, *map(int, announced))
    return Rank(_PROCESS_SALT ^ os.getpid())


def _job_in_group() -> int:
    """The first rank to ask leaves a random number in the group's store for the others."""
    store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
    return int(store.compare_set("potluck/job", "", str(secrets.randbits(63))))


def _place() -> tuple[int, int]:
    """This process's rank and world size in torch's default group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def gathered(own: dict[str, Any]) -> dict[str, Any]:
    """The stored states of all ranks, as one state. Every rank must call this."""
    states = [own] * _place()[1]
    if len(states) == 1:
        return own
    sys.modules["torch.distributed"].all_gather_object(states, own)
    return {"ranks": states}


def narrowed(stored: Any) -> Any:
    """This process's state out of a list of states, where the loader could not pick it itself.

    The loader picks by the rank of its `DistributedSampler`. A stream has no such sampler.
    """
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
