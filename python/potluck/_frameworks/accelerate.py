"""Does for a loader what `accelerator.prepare` does by replacing it: shards, moves and reports."""

import copy
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.data_loader import (
    BatchSamplerShard,
    IterableDatasetShard,
    SeedableRandomSampler,
    prepare_data_loader,
)
from accelerate.state import GradientState
from accelerate.utils import (
    broadcast_object_list,
    recursively_apply,
    send_to_device,
    synchronize_rng_states,
)

from potluck._frameworks.callers import SKIPPING_ADVICE
from potluck._loader import base
from potluck._loader.batches import Batches
from potluck._loader.engine import Engine
from potluck._loader.plan import Plan
from potluck._random.seeding import mix
from potluck._support.loaded import is_instance
from potluck.errors import InvalidArgument

_NOTHING = object()


class Prepared:
    """What a loader keeps of the accelerator that prepared it."""

    def __init__(self, engine: Engine, accelerator: Any, device_placement: bool | None) -> None:
        self._engine, plan = engine, engine.plan
        _check_supported(plan, accelerator)
        if device_placement is None:
            device_placement = accelerator.device_placement
        self._device = accelerator.device if device_placement and plan.output == "torch" else None
        self._non_blocking = accelerator.non_blocking
        self.seed: int | None = None
        """The ranks shuffle by it, so that their shards fit together."""
        self.is_as_stock = not (plan.share or plan.is_seeded_by_row)
        """Whether the loader gives the very batches that Accelerate's own would."""
        self._unprepared, self._accelerator = plan, weakref.ref(accelerator)
        self._whole = plan.keys.source
        self._sampler = getattr(self._whole, "sampler", self._whole)
        self._common_generator: torch.Generator | None = None
        self._remainder = 0
        _keep_when_skipping(accelerator)
        _drop_padding_from_metrics(accelerator)

    def attributes(self) -> dict[str, Any]:
        """The attributes that make the loader a prepared one, and a shard of what it was."""
        plan, accelerator = self._unprepared, self._accelerator()
        assert accelerator
        size = getattr(self._whole, "batch_size", plan.keys.batch_size if plan.is_stream else None)
        ranks = 1 if accelerator.split_batches else accelerator.num_processes
        total = size * ranks if size and plan.keys.is_batched else None
        attributes: dict[str, Any] = {"total_batch_size": total}
        if hasattr(plan.dataset, "__len__"):
            attributes["total_dataset_length"] = len(plan.dataset)
        self._whole = plan.keys.source
        self._sampler = getattr(self._whole, "sampler", self._whole)
        self._common_generator, self._remainder = None, 0
        if plan.keys.is_batched and not plan.is_stream:
            if self.is_as_stock:
                self._seed_as_stock(accelerator)
            attributes["batch_sampler"] = self._whole
        if accelerator.num_processes > 1 and not isinstance(self._sampler, base.DistributedSampler):
            attributes |= self._shard(plan, accelerator, total)
        return attributes

    def _seed_as_stock(self, accelerator: Any) -> None:
        """Put a copy in the sampler's place that shuffles as Accelerate would make it shuffle."""
        sampler, config = self._sampler, accelerator.dataloader_config
        if config.use_seedable_sampler and isinstance(sampler, base.RandomSampler):
            # Accelerate has `data_seed` only from 1.1 on.
            seed = {"data_seed": config.data_seed} if hasattr(config, "data_seed") else {}
            arguments = sampler.data_source, sampler.replacement, sampler._num_samples
            sampler = SeedableRandomSampler(*arguments, sampler.generator, **seed)
        elif accelerator.num_processes > 1 and not config.use_seedable_sampler:
            if getattr(sampler, "generator", False) is None:
                sampler = copy.copy(sampler)
                sampler.generator = _stock_generator(accelerator)
            self._common_generator = getattr(sampler, "generator", None)
        if self._sampler is self._whole:
            self._whole = sampler
        elif sampler is not self._sampler:
            self._whole = copy.copy(self._whole)
            self._whole.sampler = sampler
        self._sampler = sampler

    def _shard(self, plan: Plan, accelerator: Any, total: int | None) -> dict[str, Any]:
        ranks, rank = accelerator.num_processes, accelerator.process_index
        keys, split = plan.keys, accelerator.split_batches
        drop_last = getattr(self._whole, "drop_last", keys.drop_last)
        size = keys.batch_size // ranks if split else keys.batch_size
        if split and keys.batch_size % ranks and (keys.sampler is not None or plan.is_stream):
            raise InvalidArgument(f"split_batches needs a batch_size that {ranks} divides")

        is_as_stock = self.is_as_stock and keys.is_batched
        if keys.is_plain_random and len(keys.sampler) == len(plan.dataset) and not is_as_stock:
            # This is the one sharding that keeps order="any", and can resume at another world size.
            self.seed = _agreed_seed(plan, accelerator)
            self._sampler = base.DistributedSampler(plan.dataset, ranks, rank, drop_last=drop_last)
            batches = base.BatchSampler(self._sampler, size, drop_last) if keys.is_batched else None
            return {"sampler": self._sampler, "batch_sampler": batches}
        if plan.order == "any" or not keys.is_batched:
            raise InvalidArgument(
                "Potluck cannot shard this sampler for Accelerate. Pass a DistributedSampler"
            )

        whole = plan.dataset if plan.is_stream else self._sampler
        if not drop_last and total and hasattr(whole, "__len__"):
            self._remainder = len(whole) % total
        is_sharded = is_instance(whole, "datasets", "IterableDataset") and whole.n_shards >= ranks
        if is_as_stock and is_sharded and not split:
            return {"dataset": whole.shard(num_shards=ranks, index=rank), "get_sampler": type(None)}
        if plan.is_stream:
            shard = IterableDatasetShard(whole, keys.batch_size, drop_last, ranks, rank, split)
            batches = base.BatchSampler(itertools.count(), size, drop_last)
            batching = {"batch_size": size, "batch_sampler": batches}
            # Accelerate asks a loader for its sampler when it saves such a dataset.
            return {"dataset": shard, **batching, "get_sampler": type(None)}
        if hasattr(whole, "generator") and not is_as_stock:
            self.seed = _agreed_seed(plan, accelerator)
        even = accelerator.even_batches
        return {"batch_sampler": BatchSamplerShard(self._whole, ranks, rank, split, even)}

    def _set_epoch(self) -> None:
        number, plan = self._engine.epochs.number, self._engine.plan
        self._engine.set_epoch(number, [self._whole, self._sampler, plan.dataset])
        if self._common_generator:
            synchronize_rng_states(["generator"], self._common_generator)
        elif self.seed is not None and isinstance(self._sampler, base.DistributedSampler):
            self._sampler.seed = self.seed
        elif self.seed is not None:
            self._sampler.generator = torch.Generator().manual_seed(mix(self.seed, number))

    def run(self, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """One pass, whose last batch is announced to gradient accumulation and to metrics."""
        self._set_epoch()
        # What is left of a resumed pass is dealt anew, so its padding may be anywhere.
        padding = 0 if self._engine.epochs.resumed else self._engine.plan.keys.padding
        report, gradients = _Report(self._remainder, padding), GradientState()
        gradients._add_dataloader(report)
        try:
            for batch, report.end_of_dataloader in self._marking_last(begin()):
                if self._device is not None:
                    batch = send_to_device(batch, self._device, non_blocking=self._non_blocking)
                yield batch
        finally:
            gradients._remove_dataloader(report)

    def _marking_last(self, batches: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
        engine, plan = self._engine, self._engine.plan
        # Only reading on shows where a stream ends. A stock loader always reads one batch ahead,
        # and that decides which draws of the dataset come before those of the model.
        reads_ahead = self.is_as_stock or (plan.is_stream and plan.order != "latest")
        for batch in batches:
            if reads_ahead and isinstance(batches, Batches):
                yield batch, not batches.has_next()
            else:
                yield batch, bool(engine.epochs.current and engine.epochs.current.is_complete)


@dataclass(eq=False)
class _Report:
    """What Accelerate's GradientState reads from the active loader."""

    remainder: int
    """How many of the last step's gathered samples are no padding, if they come first."""
    padding: int
    """How many of the last ranks end with a sample that is padding."""
    end_of_dataloader: bool = False


def _drop_padding_from_metrics(accelerator: Any) -> None:
    """Accelerate can only cut padding off the end of what it gathers, and ours ends each rank."""
    stock, accelerator_ref = type(accelerator).gather_for_metrics, weakref.ref(accelerator)
    ranks = accelerator.num_processes

    def gather_for_metrics(input_data: Any, use_gather_object: bool = False) -> Any:
        gathered = stock(accelerator_ref(), input_data, use_gather_object)
        report = GradientState().active_dataloader
        if not (isinstance(report, _Report) and report.end_of_dataloader and report.padding):
            return gathered

        def unpadded(rows: Any) -> Any:
            each = len(rows) // ranks
            padding = {(rank + 1) * each - 1 for rank in range(ranks - report.padding, ranks)}
            kept = [row for row in range(len(rows)) if row not in padding]
            return [rows[row] for row in kept] if isinstance(rows, list) else rows[kept]

        if use_gather_object or not _are_tensors(input_data):
            return unpadded(gathered)
        return recursively_apply(unpadded, gathered)

    accelerator.gather_for_metrics = gather_for_metrics


def _are_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _check_supported(plan: Plan, accelerator: Any) -> None:
    # Accelerate has this only from 1.10 on.
    parallelism = getattr(accelerator, "parallelism_config", None)
    if parallelism and parallelism.non_data_parallel_size > 1:
        raise InvalidArgument("Potluck supports only data parallelism under Accelerate")
    if accelerator.distributed_type in ("XLA", "MEGATRON_LM"):
        raise InvalidArgument(f"Potluck does not support {accelerator.distributed_type}")
    if accelerator.num_processes == 1:
        return
    if plan.order == "latest":
        raise InvalidArgument(
            "an order='latest' stream cannot be sharded. Leave it out of prepare(), and give "
            "each rank a share name of its own"
        )
    dispatches = accelerator.dispatch_batches
    if dispatches or (dispatches is None and plan.is_stream):
        raise InvalidArgument(
            "Potluck does not send batches from one rank to the others. Set "
            "DataLoaderConfiguration(dispatch_batches=False), and each rank keeps its own part"
        )


def _stock_generator(accelerator: Any) -> Any:
    """The generator that Accelerate gives a sampler without one. Only newer versions seed it."""
    indices: Any = range(accelerator.num_processes)
    stock = torch.utils.data.DataLoader(indices, sampler=(sampler := base.RandomSampler(indices)))
    prepare_data_loader(stock, num_processes=len(indices), process_index=accelerator.process_index)
    return sampler.generator


def _agreed_seed(plan: Plan, accelerator: Any) -> int:
    generator = plan.keys.torch_generators().get("own", torch.default_generator)
    # Accelerate has `data_seed` only from 1.1 on.
    data_seed = getattr(accelerator.dataloader_config, "data_seed", None)
    choices = plan.seed, data_seed, generator.initial_seed()
    own = next(seed for seed in choices if seed is not None)
    return int(broadcast_object_list([own % 2**62])[0])


def _keep_when_skipping(accelerator: Any) -> None:
    """Scripts resume by `load_state` and `skip_first_batches`, which makes a stock loader."""
    stock, accelerator_ref = type(accelerator).skip_first_batches, weakref.ref(accelerator)

    def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
        if not isinstance(getattr(dataloader, "_prepared", None), Prepared):
            return stock(accelerator_ref(), dataloader, num_batches)
        if num_batches and not dataloader._engine.epochs.resumed:
            raise InvalidArgument(f"this loader has no unfinished pass loaded. {SKIPPING_ADVICE}")
        return dataloader

    accelerator.skip_first_batches = skip_first_batches
