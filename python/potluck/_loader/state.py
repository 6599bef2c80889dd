"""The stored state. Every later release must open what this one writes: see docs/resume.md."""

import base64
import hashlib
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from potluck._loader import base
from potluck._loader.indices import MAX_SHUFFLED, from_bitmap, shuffled, to_bitmap
from potluck._random.seeding import mix
from potluck._workers.stateful import StreamPosition
from potluck.errors import InvalidArgument

FORMAT = 3
_ADDED_IN_FORMAT_2 = {"base_seed": None, "loader_generator": None, "has_had_company": True}
# No field that Potluck writes is longer than the bitmap of the largest dataset.
_MAX_FIELD_BYTES = MAX_SHUFFLED // 8

State = dict[str, Any]


def pack(data: bytes) -> str:
    return base64.b85encode(zlib.compress(data, 1)).decode()


def unpack(text: str) -> bytes:
    return zlib.decompressobj().decompress(base64.b85decode(text), _MAX_FIELD_BYTES)


def pack_position(position: StreamPosition) -> list[Any]:
    return [position.state and pack(position.state), position.completed_iterations]


def pack_positions(positions: dict[str, StreamPosition]) -> State:
    """Those that are still at their start are left out."""
    return {name: pack_position(it) for name, it in positions.items() if any(it)}


def unpack_position(packed: list[Any]) -> StreamPosition:
    return StreamPosition(packed[0] and unpack(packed[0]), packed[1])


def _checksum(state: Mapping[str, Any]) -> str:
    fields = {name: value for name, value in state.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]


def sealed(fields: State) -> State:
    # A trip through JSON makes a copy, and one of plain types alone.
    plain: State = json.loads(json.dumps({"format": FORMAT, **fields}, default=int))
    return {**plain, "checksum": _checksum(plain)}


def _listed(stored: Any) -> list[Any]:
    if isinstance(stored, Mapping) and set(stored) == {"ranks"}:
        stored = stored["ranks"]
    return list(stored) if isinstance(stored, list | tuple) and stored else [stored]


def is_as_stock(stored: Any) -> bool:
    """Whether the state is that of a loader that was shuffled and sharded in Accelerate's way."""
    _check_intact(first := _listed(stored)[0])
    return "is_as_stock" in first


def read(stored: Any, shard: tuple[int, int], orders: list[str], dataset: State) -> State:
    """Check one state or all ranks' states, and return the state for this loader.

    The loader can finish a pass of any of the `orders`, and the first is its own.
    """
    stored_states = _listed(stored)
    for state in stored_states:
        _check_intact(state)
        _check_dataset(state["dataset"], dataset)
    states = list(map(_migrated, stored_states))
    first = states[0]
    own = next((state for state in states if (state["rank"], state["world_size"]) == shard), None)
    # If the world size has changed, an old rank keeps its generator and a new rank gets rank 0's.
    successor = own or next((state for state in states if state["rank"] == shard[0]), first)
    if any(state["progress"] is None for state in states):
        if any(state["progress"] for state in states):
            raise InvalidArgument("the ranks' states were not taken at the same step")
        return successor
    if first["order"] not in orders:
        raise InvalidArgument(
            f"the state was taken within a pass under order={first['order']!r}, and this loader "
            f"has order={orders[0]!r}"
        )
    return own or {**successor, "progress": _reshard(states, *shard)}


def _migrated(state: Mapping[str, Any]) -> State:
    # Format 3 only added fields that may be absent.
    if state["format"] > 1:
        return dict(state)
    # Format 1 did not count the pass that was under way.
    passes = state["feed_passes"] + bool(state["progress"])
    return {**state, **_ADDED_IN_FORMAT_2, "feed_passes": passes}


def _check_intact(state: Any) -> None:
    if not isinstance(state, Mapping) or "format" not in state:
        raise InvalidArgument(f"this is not the state of a Potluck loader: {state!r:.80}")
    if state["format"] not in range(1, FORMAT + 1):
        raise InvalidArgument(
            f"the state has format {state['format']!r:.20}, and this release reads up to {FORMAT}"
        )
    try:
        is_intact = state.get("checksum") == _checksum(state)
    except (TypeError, ValueError, RecursionError):
        is_intact = False
    if not is_intact:
        raise InvalidArgument("the state is damaged: it does not match its checksum")


def _check_dataset(stored: State, own: State) -> None:
    if own["fingerprint"] is None:
        aspects = ["length", "class", "contents"]
    else:
        aspects = ["length"] + ["fingerprint"] * (stored["fingerprint"] is not None)
    for aspect in aspects:
        if stored[aspect] != own[aspect]:
            advice = ". If it is the same data, vouch for that with fingerprint="
            raise InvalidArgument(
                f"the state is for another dataset: its {aspect} was {stored[aspect]!r}, and is "
                f"now {own[aspect]!r}{advice * (aspect in ('class', 'contents'))}"
            )


def _reshard(states: list[State], rank: int, world_size: int) -> State:
    """Divide what all ranks left undelivered among the new ranks, padded as torch pads."""
    first, ranks = states[0], sorted(state["rank"] for state in states)
    if ranks != list(range(first["world_size"])):
        raise InvalidArgument(
            f"the state is that of rank {', '.join(map(str, ranks))} of {first['world_size']}, and "
            f"this is rank {rank} of {world_size}. Load the rank's own state, or a list of all"
        )
    if len({(state["epoch"], state["world_size"]) for state in states}) > 1:
        raise InvalidArgument("the ranks' states were not taken at the same step")
    if any("undelivered" not in state["progress"] for state in states):
        raise InvalidArgument(
            "a pass can change its world size only under order='any' or a plain DistributedSampler"
        )
    left = np.unique(
        np.concatenate([from_bitmap(unpack(s["progress"]["undelivered"])) for s in states])
    )
    seed = min(state["progress"]["seed"] for state in states)
    padded = base.count_batches(len(left), world_size, drop_last=False) * world_size
    share = pack(to_bitmap(np.resize(shuffled(left, seed), padded)[rank::world_size]))
    return {
        "seed": mix(seed, rank, world_size),
        "sampler_epoch": first["progress"]["sampler_epoch"],
        "undelivered": share,
        **(
            {"remainder": share, "reach": 0, "gaps": [], "check": 0}
            if first["order"] == "fixed"
            else {}
        ),
    }
