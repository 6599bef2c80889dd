"""The user's code, and what a worker must know to call it."""

import itertools
import reprlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from potluck._fingerprint import ConfigReads, PartialConfig, fingerprint
from potluck._samples.codec import ANY_OBJECT, Codec
from potluck._samples.output import Output
from potluck._workers.stateful import StreamPosition


class PartialConfigs(list[PartialConfig]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is not forked has other objects, if only for the configs in globals."""
        return type(None) if self else PartialConfigs, ()


@dataclass(frozen=True)
class Recipe:
    dataset: Any
    collate_fn: Callable[[Any], Any] | None
    """None for default collation, which is done as rows are copied."""
    worker_init_fn: Callable[[int], object] | None
    batched: bool
    drop_last: bool
    fetches_batches: bool
    """Whether the dataset's `__getitems__` is used."""
    seeds_together: bool
    """Whether a block is seeded once, by its first seed, and not each row by its own."""
    skips_errors: bool = False
    is_shared: bool = False
    kept_suffixes: frozenset[bytes] = frozenset()
    """The suffixes of the files that the probe saw the dataset read once, and then not again."""
    codec: Codec = ANY_OBJECT
    """How samples, keys and errors travel. Those that may cross hosts must be nothing but data."""
    ignores_seed: bool = False
    """Whether the probe saw samples that draw no random number."""
    splits_batches: bool = False
    """Whether the probe saw that `__getitems__` makes each sample without regard to its batch."""
    is_vouched: bool = False
    period: int = 0
    """If set, a worker reads `dataset[key % period]`. A subset that holds an index twice gives the
    second copy the key `index + period`, because the hub keeps sets of keys."""
    whole: Any = None
    """The dataset that the user passed, if `dataset` is the base under its subsets."""
    output: str = "numpy"
    positions: tuple[StreamPosition, ...] = ()
    """For each worker, where its first pass over a stateful stream begins."""
    config_reads: ConfigReads | None = None
    """What the fingerprint was taken with."""
    configs: PartialConfigs | None = field(default_factory=PartialConfigs)
    """Those that a worker must watch. If this is None, it takes the fingerprint to find them."""

    def partial_configs(self) -> list[PartialConfig]:
        if self.configs is None:
            return fingerprint(self.dataset, config_reads=self.config_reads).configs
        return self.configs

    def base_keys(self, keys: list[Any]) -> list[Any]:
        return [key % self.period for key in keys] if self.period else keys

    def next_samples(self, stream: Iterator[Any], batch_size: int) -> list[Any]:
        """The samples of a finite stream's next batch. There are none at its end."""
        samples = list(itertools.islice(stream, batch_size))
        return [] if self.drop_last and len(samples) < batch_size else samples

    def collate(self, samples: Any) -> Any:
        assert self.collate_fn is not None
        return self.collate_fn(samples if self.batched else samples[0])

    def batch_of(self, samples: Any, output: Output) -> Any:
        """Collate samples that have not been written to columns."""
        if self.collate_fn is not None:
            return self.collate(samples)
        return output.collate(samples) if self.batched else output.convert(samples[0])


def has_getitems(dataset: Any) -> bool:
    """Whether fetching a batch is anything more than fetching each of its samples."""
    data = sys.modules.get("torch.utils.data")
    while data and type(dataset) is data.Subset:
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


def describe(key: object) -> str:
    return f"dataset[{reprlib.repr(key)}]"


def describe_some(keys: list[Any], most: int = 8) -> str:
    return ", ".join(map(describe, keys[:most])) + ", ..." * (len(keys) > most) or "a stream"
