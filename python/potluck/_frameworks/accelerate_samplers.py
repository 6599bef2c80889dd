"""Looks through the samplers that Accelerate puts around a shuffle, for `potluck run --order any`.

Accelerate still decides which samples a rank reads in an epoch, and only their order becomes free.
So the ranks need not agree on anything more, and may even differ in whether they share.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from potluck._support.loaded import loaded


def _is(value: object, name: str) -> bool:
    """A subclass may do anything, so only Accelerate's very class counts."""
    return type(value) is loaded("accelerate.data_loader", name)


def without_skipping(batches: Any) -> tuple[Any, int]:
    """The batch sampler under `skip_first_batches`, and how many batches that leaves out."""
    skipped = 0
    while _is(batches, "SkipBatchSampler"):
        batches, skipped = batches.batch_sampler, skipped + batches.skip_batches
    return batches, skipped


class RankShuffle:
    """A sampler of the indices that one rank reads of a shuffle. They are all different."""

    def __init__(self, batches: Any, sampler: Any) -> None:
        self._batches, self._sampler = batches, sampler
        self._is_shard = _is(batches, "BatchSamplerShard")
        self._ranks = batches.num_processes if self._is_shard else 1
        is_split = self._is_shard and batches.split_batches
        self.batch_size: int = batches.batch_size // (self._ranks if is_split else 1)

    @classmethod
    def of(cls, batches: Any) -> "RankShuffle | None":
        """None unless the batch sampler is a uniform shuffle in one of Accelerate's classes."""
        whole = batches.batch_sampler if _is(batches, "BatchSamplerShard") else batches
        if type(whole) is not loaded("torch.utils.data", "BatchSampler"):
            return None
        sampler = whole.sampler
        is_plain = type(sampler) is loaded("torch.utils.data", "RandomSampler")
        if not (_is(sampler, "SeedableRandomSampler") or (is_plain and whole is not batches)):
            return None
        shuffle = cls(batches, sampler)
        can_differ = max(len(sampler), len(shuffle)) <= shuffle.span
        return shuffle if can_differ and not sampler.replacement else None

    @property
    def span(self) -> int:
        return len(self._sampler.data_source)

    def _in_last_step(self) -> int | None:
        """How many samples this rank has in an incomplete last step, or None if there is none."""
        rest = len(self._sampler) % (self.batch_size * self._ranks)
        before = self.batch_size * (self._batches.process_index if self._is_shard else 0)
        is_read = rest and not self._batches.drop_last
        return min(max(rest - before, 0), self.batch_size) if is_read else None

    @property
    def padding(self) -> int:
        """How many of the last indices only fill the batch. `gather_for_metrics` drops those."""
        last = self._in_last_step()
        is_padded = self._is_shard and self._batches.even_batches
        return self.batch_size - last if is_padded and last is not None else 0

    def __len__(self) -> int:
        steps = len(self._sampler) // (self.batch_size * self._ranks)
        return int(steps * self.batch_size + (self._in_last_step() or 0) + self.padding)

    def __iter__(self) -> Iterator[int]:
        indices = [index for batch in self._batches for index in batch]
        if padding := self.padding:
            # Accelerate pads with the epoch's first samples, which may be this rank's own.
            del indices[-padding:]
            others = np.setdiff1d(np.arange(self.span), indices, assume_unique=True)
            indices += np.random.default_rng(indices[:8]).choice(others, padding, False).tolist()
        return iter(indices)
