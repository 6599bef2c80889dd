"""The loader's base class and samplers: torch's where it is installed, else small stand-ins."""

import importlib.util
import itertools
import multiprocessing
import re
import sys
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from potluck.errors import InvalidArgument

HAS_TORCH = importlib.util.find_spec("torch") is not None
_OLDEST_TORCH = 2, 1


@dataclass
class _RandomSampler:
    data_source: Sized
    replacement = False
    generator = None

    @property
    def num_samples(self) -> int:
        return len(self.data_source)

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        yield from np.random.permutation(len(self)).tolist()


@dataclass
class _SequentialSampler:
    data_source: Sized

    def __len__(self) -> int:
        return len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))


@dataclass
class _BatchSampler:
    sampler: Any
    batch_size: int
    drop_last: bool

    def __len__(self) -> int:
        return count_batches(len(self.sampler), self.batch_size, self.drop_last)

    def __iter__(self) -> Iterator[list[Any]]:
        return in_batches(self.sampler, self.batch_size, self.drop_last)


class _Loader:
    """Keeps the arguments, which are checked already, as torch's loader does."""

    def __init__(self, *, shuffle: bool | None, **arguments: Any) -> None:
        vars(self).update(arguments)
        if self.generator is not None:
            raise InvalidArgument("generator is torch's, and torch is not installed; use seed")
        if self.num_workers and arguments["prefetch_factor"] is None:
            self.prefetch_factor = 2
        if isinstance(context := arguments["multiprocessing_context"], str):
            self.multiprocessing_context = multiprocessing.get_context(context)
        if arguments["sampler"] is None:
            self.sampler = (_RandomSampler if shuffle else _SequentialSampler)(self.dataset)
        if arguments["batch_sampler"] is not None:
            self.batch_size = None
        elif (size := arguments["batch_size"]) is not None:
            self.batch_sampler = _BatchSampler(self.sampler, size, arguments["drop_last"])

    def __class_getitem__(cls, _: object) -> type:
        return cls

    dataset: Any
    generator: Any
    num_workers: int


def check_torch_version() -> None:
    version = str(sys.modules["torch"].__version__) if HAS_TORCH else None
    if version and tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise InvalidArgument(f"Potluck needs torch {oldest} or later, and this is torch {version}")


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def count_batches(samples: int, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else -(-samples // batch_size)


def in_batches(values: Iterable[Any], batch_size: int, drop_last: bool) -> Iterator[list[Any]]:
    rest = iter(values)
    while batch := list(itertools.islice(rest, batch_size)):
        if len(batch) == batch_size or not drop_last:
            yield batch


if TYPE_CHECKING or HAS_TORCH:
    from torch.utils.data import (
        BatchSampler,
        DistributedSampler,
        IterableDataset,
        IterDataPipe,
        RandomSampler,
        SequentialSampler,
        SubsetRandomSampler,
        WeightedRandomSampler,
        default_collate,
        default_convert,
    )
    from torch.utils.data import DataLoader as Loader
else:
    Loader, RandomSampler, BatchSampler = _Loader, _RandomSampler, _BatchSampler
    SequentialSampler = _SequentialSampler
    DistributedSampler = IterableDataset = IterDataPipe = type("Absent", (), {})
    SubsetRandomSampler = WeightedRandomSampler = DistributedSampler
    default_collate = default_convert = None

__all__ = [
    "HAS_TORCH",
    "BatchSampler",
    "DistributedSampler",
    "IterDataPipe",
    "IterableDataset",
    "Loader",
    "RandomSampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
    "check_torch_version",
    "count_batches",
    "default_collate",
    "default_convert",
    "in_batches",
    "length_of",
]
