"""Chooses the order of a delegate that shares."""

from typing import Any

import torch
from torch.utils import data

from potluck._frameworks import is_read_by_accelerate
from potluck._frameworks.accelerate_samplers import RankShuffle, without_skipping
from potluck._loader.loader import DataLoader
from potluck._loader.notices import order_kept
from potluck._support.log import count, warn

_SKIPPING = "may repeat some of that epoch's samples and miss others"


def set_order(delegate: DataLoader[Any], name: str, asked: str | None, first_seed: int) -> str:
    """Returns a line that explains the order to the user.

    The loader judges its sampler. This adds the reasons that lie in the rest of the script.
    `first_seed` is the seed that torch gave its generator, before the script could set one.
    """
    if isinstance(delegate.dataset, data.IterableDataset):
        return f"{name} shares its stream with jobs that have the same seed and num_workers"
    batches, skipped = without_skipping(delegate.batch_sampler)
    shuffle = RankShuffle.of(batches)
    if shuffle is not None:
        batches = data.BatchSampler(shuffle, shuffle.batch_size, drop_last=False)
    may_reorder, why_kept = delegate._describe_order(batches)
    if may_reorder and skipped and asked == "any":
        warn(
            f"{name} resumes an epoch by skipping {count(skipped, 'batch', 'es')} of its sampler's "
            f"order. If the interrupted run shared under --order any, this {_SKIPPING}. To resume "
            "exactly, use checkpoints from the end of an epoch, or potluck.transformers.Trainer"
        )
    if skipped or not may_reorder:
        why = "its sampler is not one that Potluck may reorder"
        return f"{name} keeps its sampler's order (order='fixed'), because {why}"
    if asked:
        why_kept = None if asked == "any" else "--order says so"
    elif not why_kept and torch.initial_seed() != first_seed:
        why_kept = (
            "the script has seeded torch, and may resume by skipping batches or be a replicate"
        )
    elif not why_kept and is_read_by_accelerate():
        # The run that is interrupted must keep the order too, or the wrong batches are skipped.
        why_kept = "Accelerate resumes it by skipping batches"
    if why_kept:
        return order_kept(name, why_kept, "--order any")
    # torch's `__setattr__` forbids assigning a sampler.
    vars(delegate).update(order="any", batch_sampler=batches)
    line = f"{name} reads with order='any', which shares with jobs of any offset and speed"
    if is_read_by_accelerate():
        line += f". A run that Accelerate resumes from within an epoch {_SKIPPING}"
    return line
