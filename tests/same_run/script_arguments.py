"""Turns the description of a loader into the arguments that a script would pass."""

import functools
import random

import numpy as np
import torch
from script_datasets import GLOBAL_DRAWS
from torch.utils import data


class Lazy(data.Sampler):
    """Draws each index when it is asked for, so the order shows how far a loader reads ahead."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        for _ in range(self.length):
            yield sum(draw() for draw in GLOBAL_DRAWS.values()) % self.length


class LazyBatches(Lazy):
    def __len__(self):
        return self.length // 3

    def __iter__(self):
        for _ in range(len(self)):
            yield torch.randint(self.length, (random.randint(1, 5),)).tolist()


class Repeating(data.Sampler):
    """Repeated augmentation: all ranks get the same indices, and each index comes twice."""

    def __init__(self, length):
        self.length, self.epoch = length, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.length // 2 * 2

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.length), self.length // 2) * 2)


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _seed_numpy(worker):
    np.random.seed(40 + worker)


def _seed_by_rank(rank, worker):
    seed_everything(1000 * (rank + 1) + worker)


def _edit_dataset(worker):
    data.get_worker_info().dataset.level += 100 * (worker + 1)


def _collate_with_draws(samples):
    collate = data.default_collate if isinstance(samples, list) else data.default_convert
    return {**collate(samples), "collate": [draw() for draw in GLOBAL_DRAWS.values()]}


def _generator(seed):
    return None if seed is None else torch.Generator().manual_seed(seed)


def _order(spec, dataset, rank, ranks):
    if spec.order in ("sequential", "shuffle"):
        return {"shuffle": spec.order == "shuffle"}
    length, own = len(dataset), {"generator": _generator(spec.sampler_seed)}
    if spec.order == "lazy batches":
        return {"batch_sampler": LazyBatches(length)}
    weights = [1 + index % 4 for index in range(length)]
    samplers = {
        "random": lambda: data.RandomSampler(dataset, **own),
        "replacement": lambda: data.RandomSampler(dataset, True, length + 3, **own),
        "weighted": lambda: data.WeightedRandomSampler(weights, length, **own),
        "subset": lambda: data.SubsetRandomSampler(range(0, length, 2), **own),
        "distributed": lambda: data.DistributedSampler(dataset, ranks, rank, seed=3),
        "shard": lambda: data.DistributedSampler(dataset, 3, 1),
        "repeating": lambda: Repeating(length),
        "lazy": lambda: Lazy(length),
    }
    return {"sampler": samplers[spec.order]()}


def arguments_for(spec, dataset, rank, ranks):
    if spec.held_out_fold is not None:
        dataset = data.Subset(dataset, spec.indices)
    initializers = {
        "seeds numpy": _seed_numpy,
        "seeds by rank": functools.partial(_seed_by_rank, rank),
        "edits dataset": _edit_dataset,
    }
    arguments = {
        "dataset": dataset,
        "num_workers": spec.workers,
        "generator": _generator(spec.generator),
        "worker_init_fn": initializers.get(spec.worker_init),
        "collate_fn": _collate_with_draws if spec.collate_draws else None,
        **_order(spec, dataset, rank, ranks),
    }
    if "batch_sampler" not in arguments:
        arguments |= {"batch_size": spec.batch_size, "drop_last": spec.drop_last}
    if spec.workers:
        arguments |= {"persistent_workers": spec.persistent, "prefetch_factor": spec.prefetch}
    return arguments
