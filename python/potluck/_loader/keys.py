"""Where a loader's keys come from: its samplers, and the random generators that they use."""

import copy
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck._frameworks.accelerate_samplers import RankShuffle
from potluck._loader import base
from potluck._loader.indices import MAX_SHUFFLED, Indices, shuffled
from potluck._random.generators import sampler_states, set_sampler_states
from potluck._workers.stateful import Tracker


@dataclass(frozen=True)
class Keys:
    source: Any
    """The batch sampler, or without batching the sampler."""
    is_batched: bool
    sampler: Any
    """The sampler of single keys, or None if a batch sampler keeps them to itself."""
    batch_size: int
    drop_last: bool
    generator: Any

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.sampler, base.DistributedSampler)

    @property
    def shard(self) -> tuple[int, int]:
        """The loader's rank and world size."""
        return (self.sampler.rank, self.sampler.num_replicas) if self.is_sharded else (0, 1)

    @property
    def is_plain_random(self) -> bool:
        return (
            type(self.sampler) is base.RandomSampler
            and not self.sampler.replacement
            and self.sampler.num_samples <= len(self.sampler.data_source) <= MAX_SHUFFLED
        )

    @property
    def is_uniform_shuffle(self) -> bool:
        if type(self.sampler) is base.DistributedSampler:
            return bool(self.sampler.shuffle) and self.sampler.total_size <= MAX_SHUFFLED
        if type(self.sampler) is RankShuffle:
            return self.sampler.span <= MAX_SHUFFLED
        return self.is_plain_random

    @property
    def chosen_by(self) -> str | None:
        """Why Potluck thinks that the script has chosen the shuffle's order, or None if not."""
        if self.generator is not None or getattr(self.sampler, "generator", None) is not None:
            return "it has a generator of its own"
        return "its DistributedSampler has a seed of its own" if self.is_sharded else None

    @property
    def rank(self) -> int | None:
        """The rank that a sampler says it reads for, as timm's do and torch's."""
        rank = getattr(self.innermost, "rank", None)
        return rank if isinstance(rank, int) and hasattr(self.innermost, "num_replicas") else None

    @property
    def is_subset_shuffle(self) -> bool:
        return type(self.sampler) is base.SubsetRandomSampler

    @property
    def draws_with_replacement(self) -> bool:
        stock = base.RandomSampler, base.WeightedRandomSampler
        return type(self.sampler) in stock and bool(self.sampler.replacement)

    @property
    def span(self) -> int | None:
        """For a stock sampler whose keys count from 0, how many there are to choose from."""
        kind = type(self.sampler)
        if kind in (base.RandomSampler, base.SequentialSampler):
            return base.length_of(self.sampler.data_source)
        if kind is base.DistributedSampler:
            return len(self.sampler.dataset)
        if kind is RankShuffle:
            return int(self.sampler.span)
        return len(self.sampler.weights) if kind is base.WeightedRandomSampler else None

    def weights(self) -> NDArray[np.float64]:
        """The weights of a `WeightedRandomSampler`. They are empty for any other sampler."""
        if type(self.sampler) is not base.WeightedRandomSampler:
            return np.empty(0)
        return np.array(self.sampler.weights.numpy(force=True), np.float64)

    @property
    def padding(self) -> int:
        """How many of the last ranks end their pass with a sample that another rank has too."""
        if type(self.sampler) is not base.DistributedSampler or self.drop_last:
            return 0
        return max(0, int(self.sampler.total_size) - (self.span or 0))

    @property
    def own_padding(self) -> int:
        """How many samples at the end of this rank's pass another rank has too."""
        if type(self.sampler) is RankShuffle:
            return self.sampler.padding
        rank, ranks = self.shard
        return int(rank >= ranks - self.padding)

    @property
    def innermost(self) -> Any:
        """The sampler that may have a state: the batch sampler, unless that is torch's own."""
        return self.source if self.sampler is None else self.sampler

    @property
    def draws_only_at_first(self) -> bool:
        """True if prefetching cannot change the sampler's random draws."""
        stock = base.RandomSampler, base.SequentialSampler, base.DistributedSampler
        return type(self.sampler) in stock and getattr(self.sampler, "generator", None) is None

    def uniform_indices(self) -> Indices:
        """One pass of a uniform shuffle as an array. It draws just what the sampler would draw."""
        sampler = self.sampler
        if self.is_subset_shuffle:
            order = sys.modules["torch"].randperm(len(sampler.indices), generator=sampler.generator)
            return np.array(order.numpy(force=True), np.uint32)
        if not base.HAS_TORCH or not self.is_plain_random or sampler.generator is not None:
            return np.fromiter(sampler, np.uint32)
        # A list of Python integers would cost more than all else between two passes.
        torch = sys.modules["torch"]
        options = {"generator": torch.Generator().manual_seed(draw_seed(None)), "device": "cpu"}
        order = torch.randperm(len(sampler.data_source), dtype=torch.int32, **options)
        indices: Indices = order.numpy().view(np.uint32)
        return indices[: sampler.num_samples]

    def tracker(self, start: bytes | None) -> Tracker | None:
        """A wrapper that follows the sampler's state, or None for torch's own, which have none."""
        is_stock = type(self.innermost).__module__.startswith(("torch.", "builtins", "potluck."))
        return None if is_stock else Tracker(self.innermost, start)

    def opened(self, seed: int | None, tracker: Tracker | None) -> Any:
        """The iterable whose entries are a pass's batches, or without batching its keys."""
        if tracker and self.innermost is self.source:
            return tracker
        if tracker:
            return base.BatchSampler(tracker, self.batch_size, self.drop_last)
        return self.source if seed is None else self._seeded(seed)

    def batches(self, entries: Iterator[Any]) -> Iterator[list[Any]]:
        """Each batch's keys. The first is read now, as a sampler shuffles only when it is read."""
        # Nothing may call `iter()` on it again: a sampler that is its own iterator would restart.
        entries = map(next, itertools.repeat(entries))
        first = list(itertools.islice(entries, 1))
        entries = itertools.chain(first, entries if first else ())
        return map(list, entries) if self.is_batched else ([key] for key in entries)

    def _seeded(self, seed: int) -> Any:
        """The source, with a stock sampler's own randomness taken from `seed`."""
        sampler = self.sampler
        if getattr(sampler, "generator", True) is not None:
            return self.source
        if self.is_plain_random:
            everything = np.arange(len(sampler.data_source), dtype=np.uint32)
            sampler = shuffled(everything, seed)[: sampler.num_samples].tolist()
        elif type(sampler).__module__.startswith("torch."):
            sampler = copy.copy(sampler)
            sampler.generator = sys.modules["torch"].Generator().manual_seed(seed)
        if self.is_batched:
            return base.in_batches(sampler, self.batch_size, self.drop_last)
        return sampler

    def torch_generators(self) -> dict[str, Any]:
        """torch's global generator, the sampler's, and the loader's if that is a third one."""
        if not base.HAS_TORCH:
            return {}
        # Accelerate's shard of a batch sampler holds the whole one under this name.
        sampler = getattr(getattr(self.source, "batch_sampler", None), "sampler", self.sampler)
        own = getattr(sampler, "generator", None) or self.generator
        loader = None if own is self.generator else self.generator
        named = {"torch": sys.modules["torch"].default_generator, "own": own, "loader": loader}
        return {name: held for name, held in named.items() if hasattr(held, "get_state")}

    def random_states(self) -> dict[str, bytes]:
        """The generators that a sampler may draw from, as plain bytes."""
        return sampler_states(self.torch_generators())

    def set_random_states(self, states: dict[str, bytes]) -> None:
        set_sampler_states(self.torch_generators(), states)


def draw_seed(generator: Any) -> int:
    """Draw a seed in just the way that torch does, for its workers or for a shuffle."""
    if not base.HAS_TORCH:
        return int(np.random.randint(2**63 - 1))
    torch = sys.modules["torch"]
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
