"""Reads samplers: as torch would, from a seed, or over again for a resumed pass."""

import copy
import hashlib
import itertools
import random
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from potluck._loader import base

Indices: TypeAlias = NDArray[np.uint32]
MAX_SHUFFLED = 1 << 30
"""The largest dataset that can be read under `order="any"`: its bitmaps must fit a message."""


def mix(*parts: int | str) -> int:
    """Derive a 63-bit seed. Stored states depend on this staying as it is."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def shuffled(indices: Indices, seed: int) -> Indices:
    """Sort by a hash (SplitMix64), which no release of NumPy or torch can change."""
    keys = indices.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return indices[np.argsort(keys ^ (keys >> np.uint64(31)))]


def batching(loader: Any) -> tuple[Any, int, bool]:
    """The sampler of single indices, the batch size and `drop_last`.

    The sampler is None where a batch sampler keeps them to itself.
    """
    batches = loader.batch_sampler
    if batches is None:
        return loader.sampler, 1, False
    if type(batches) is base.BatchSampler:
        return batches.sampler, batches.batch_size, batches.drop_last
    return None, 1, False


def index_sampler(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _is_plain_random(sampler: Any) -> bool:
    return (
        type(sampler) is base.RandomSampler
        and not sampler.replacement
        and sampler.num_samples <= len(sampler.data_source) <= MAX_SHUFFLED
    )


def is_uniform_shuffle(loader: Any) -> bool:
    sampler = batching(loader)[0]
    if type(sampler) is base.DistributedSampler:
        return bool(sampler.shuffle) and sampler.total_size <= MAX_SHUFFLED
    return _is_plain_random(sampler)


def draws_only_at_first(loader: Any) -> bool:
    """Whether nobody can tell how far ahead the sampler is read."""
    sampler = batching(loader)[0]
    stock = base.RandomSampler, base.SequentialSampler, base.DistributedSampler
    return type(sampler) in stock and getattr(sampler, "generator", None) is None


def uniform_indices(sampler: Any) -> Indices:
    """One pass of a uniform sampler, with the draws that it would make from the trainer."""
    if not base.HAS_TORCH or not _is_plain_random(sampler) or sampler.generator is not None:
        return np.fromiter(sampler, np.uint32)
    # Without a list of Python integers, which costs more than all else between two passes.
    torch = sys.modules["torch"]
    options = {"generator": torch.Generator().manual_seed(_draw_seed(None)), "device": "cpu"}
    order = torch.randperm(len(sampler.data_source), dtype=torch.int32, **options)
    indices: Indices = order.numpy().view(np.uint32)
    return indices[: sampler.num_samples]


def shard(loader: Any) -> tuple[int, int]:
    """The loader's rank and world size."""
    sampler = batching(loader)[0]
    is_sharded = isinstance(sampler, base.DistributedSampler)
    return (sampler.rank, sampler.num_replicas) if is_sharded else (0, 1)


def generator_of(loader: Any) -> Any:
    held = getattr(batching(loader)[0], "generator", None) or loader.generator
    return held if hasattr(held, "get_state") else None


def draw_base_seed(loader: Any) -> int:
    """The one draw that torch makes from the trainer's generator for its workers."""
    if not base.HAS_TORCH:
        return int(np.random.randint(2**63 - 1))
    return _draw_seed(loader.generator)


def _draw_seed(generator: Any) -> int:
    torch = sys.modules["torch"]
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def _seeded(loader: Any, seed: int) -> Any:
    """The index sampler, with a stock sampler's own randomness taken from `seed`."""
    sampler, batch_size, drop_last = batching(loader)
    if getattr(sampler, "generator", True) is not None:
        return index_sampler(loader)
    if _is_plain_random(sampler):
        everything = np.arange(len(sampler.data_source), dtype=np.uint32)
        sampler = shuffled(everything, seed)[: sampler.num_samples].tolist()
    elif type(sampler).__module__.startswith("torch."):
        sampler = copy.copy(sampler)
        sampler.generator = sys.modules["torch"].Generator().manual_seed(seed)
    if loader.batch_sampler is None:
        return sampler
    return base.in_batches(sampler, batch_size, drop_last)


def opening_steps(loader: Any, is_first: bool) -> list[str]:
    """What torch does before it reads a sampler. Doing the same gives the same indices."""
    if loader.persistent_workers and not is_first:
        return ["iter"]
    if loader.seed is not None:
        return ["draw", "iter"]
    return ["iter", "draw", "iter"] if loader.num_workers else ["iter", "draw"]


def open_sampler(loader: Any, steps: list[str], number: int) -> tuple[Iterator[Any], int | None]:
    """Begin reading the sampler for pass `number`. Also returns the base seed, if it was drawn."""
    sampler = index_sampler(loader)
    if loader.seed is not None:
        sampler = _seeded(loader, mix("shuffle", loader.seed, number))
    entries, base_seed = iter(()), None
    for step in steps:
        if step == "iter":
            entries = iter(sampler)
        else:
            base_seed = draw_base_seed(loader)
    # Nothing may call `iter()` on it again: a sampler that is its own iterator would start over.
    entries = map(next, itertools.repeat(entries))
    # A sampler that is a generator draws its randomness only when it is first read.
    return itertools.chain(list(itertools.islice(entries, 1)), entries), base_seed


def random_states(loader: Any) -> dict[str, bytes]:
    """The generators that a sampler may draw from, as plain bytes."""
    numpy_state: Any = np.random.get_state(legacy=False)
    states = {"python": np.array(random.getstate()[1], "<u4").tobytes()}
    if numpy_state["bit_generator"] == "MT19937":
        words = numpy_state["state"]
        states["numpy"] = np.append(words["key"], words["pos"]).astype("<u4").tobytes()
    for name, generator in _torch_generators(loader).items():
        states[name] = generator.get_state().numpy().tobytes()
    return states


def set_random_states(loader: Any, states: dict[str, bytes]) -> None:
    if "python" in states:
        words = np.frombuffer(states["python"], "<u4")
        random.setstate((3, tuple(words.tolist()), None))
    if "numpy" in states:
        words = np.frombuffer(states["numpy"], "<u4")
        np.random.set_state(("MT19937", words[:-1], int(words[-1]), 0, 0.0))
    for name, generator in _torch_generators(loader).items():
        if name in states:
            state = np.frombuffer(states[name], np.uint8).copy()
            generator.set_state(sys.modules["torch"].from_numpy(state))


def _torch_generators(loader: Any) -> dict[str, Any]:
    if not base.HAS_TORCH:
        return {}
    generators = {"torch": sys.modules["torch"].default_generator, "own": generator_of(loader)}
    return {name: generator for name, generator in generators.items() if generator is not None}
