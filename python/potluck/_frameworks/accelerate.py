"""The adapter for Accelerate, and so for the Hugging Face Trainer.

`accelerator.prepare` replaces a torch loader with one of its own, called a stock loader here. That
shards the samples, moves the batches to the device and announces the last. A Potluck loader is not
replaced, so this adapter does those things for it.
"""

import copy
import itertools
import weakref
from collections.abc import Iterator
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
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

from potluck._frameworks.adapter import SKIPPING_ADVICE, Adapter, Loader, Sampling
from potluck._frameworks.checkpoints import add_hooks
from potluck._random.seeding import mix
from potluck._support.loaded import is_instance
from potluck.errors import InvalidArgument


class Accelerate(Adapter):
    def __init__(self, loader: Loader, accelerator: Any, device_placement: bool | None) -> None:
        sampling = self._unprepared = loader._describe_sampling()
        _check_supported(sampling, accelerator)
        if device_placement is None:
            device_placement = accelerator.device_placement
        is_moved = device_placement and sampling.output == "torch"
        self._device = accelerator.device if is_moved else None
        self._non_blocking = accelerator.non_blocking
        self._accelerator = weakref.ref(accelerator)
        self._is_as_stock = sampling.gives_torch_batches
        """Whether the loader gives the very batches that a stock one would."""
        loader._stands_for_shuffle = sampling.order == "any"
        self._install(loader)
        add_hooks(loader, accelerator)
        _keep_when_skipping(accelerator)
        _drop_padding_from_metrics(accelerator)

    def iterate(self, loader: Loader) -> Iterator[Any]:
        """One pass, whose last batch is announced to gradient accumulation and to metrics."""
        sampling, position = loader._describe_sampling(), loader._describe_position()
        self._set_epoch(position.epoch, sampling.dataset)
        # The rest of a resumed pass is divided among the ranks anew, so padding may be anywhere.
        report = _Report(self._remainder, 0 if position.is_mid_pass else sampling.padding)
        # Only reading on shows where a stream ends. A stock loader always reads one batch ahead,
        # and that decides which draws of the dataset come before those of the model.
        reads_ahead = self._is_as_stock or (sampling.is_stream and sampling.order != "latest")
        gradients = GradientState()
        gradients._add_dataloader(report)
        try:
            for batch, report.end_of_dataloader in loader._mark_last_batch(reads_ahead):
                if self._device is not None:
                    batch = send_to_device(batch, self._device, non_blocking=self._non_blocking)
                yield batch
        finally:
            gradients._remove_dataloader(report)

    def state_dict(self, loader: Loader) -> dict[str, Any]:
        return loader._save_state(is_as_stock=self._is_as_stock)

    def before_load(self, loader: Loader, is_as_stock: bool) -> None:
        if self._is_as_stock and not is_as_stock:
            # The job that is resumed was sharded in Potluck's own way, and must go on so.
            self._is_as_stock = False
            self._install(loader)

    def _install(self, loader: Loader) -> None:
        """Gives the loader the attributes of a stock one, and the samplers of this rank's shard."""
        sampling, accelerator = self._unprepared, self._accelerator()
        assert accelerator
        self._whole = sampling.source
        """The batch sampler of all ranks together."""
        self._sampler = getattr(self._whole, "sampler", self._whole)
        self._common_generator: torch.Generator | None = None
        self._remainder = 0
        size = sampling.batch_size if sampling.is_stream else getattr(self._whole, "batch_size", 0)
        ranks = 1 if accelerator.split_batches else accelerator.num_processes
        total = size * ranks if size and sampling.is_batched else None
        attributes: dict[str, Any] = {"total_batch_size": total}
        if hasattr(sampling.dataset, "__len__"):
            attributes["total_dataset_length"] = len(sampling.dataset)
        if sampling.is_batched and not sampling.is_stream:
            if self._is_as_stock:
                self._seed_as_stock(accelerator)
            attributes["batch_sampler"] = self._whole
        if accelerator.num_processes > 1 and not isinstance(self._sampler, DistributedSampler):
            attributes |= self._shard(accelerator, total)
        # torch forbids assigning a sampler or a dataset, so this goes round its `__setattr__`.
        vars(loader).update(attributes)

    def _seed_as_stock(self, accelerator: Any) -> None:
        """Replaces the sampler with a copy that shuffles as that of a stock loader would."""
        sampler, config = self._sampler, accelerator.dataloader_config
        if config.use_seedable_sampler and isinstance(sampler, RandomSampler):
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

    def _shard(self, accelerator: Any, total: int | None) -> dict[str, Any]:
        """The attributes with which the loader reads only this rank's part."""
        ranks, rank = accelerator.num_processes, accelerator.process_index
        sampling, split = self._unprepared, accelerator.split_batches
        dataset, sampler, batch_size = sampling.dataset, sampling.sampler, sampling.batch_size
        drop_last = getattr(self._whole, "drop_last", sampling.drop_last)
        size = batch_size // ranks if split else batch_size
        if split and batch_size % ranks and (sampler is not None or sampling.is_stream):
            raise InvalidArgument(f"split_batches needs a batch_size that {ranks} divides")

        is_as_stock = self._is_as_stock and sampling.is_batched
        if sampling.is_plain_random and len(sampler) == len(dataset) and not is_as_stock:
            # This is the one sharding that keeps order="any", and can resume at another world size.
            self.seed = _agreed_seed(sampling, accelerator)
            self._sampler = DistributedSampler(dataset, ranks, rank, drop_last=drop_last)
            batches = BatchSampler(self._sampler, size, drop_last) if sampling.is_batched else None
            return {"sampler": self._sampler, "batch_sampler": batches}
        if sampling.order == "any" or not sampling.is_batched:
            advice = "Pass order='fixed'" if sampling.is_batched else "Pass a DistributedSampler"
            raise InvalidArgument(f"Potluck cannot shard this sampler for Accelerate. {advice}")

        whole = dataset if sampling.is_stream else self._sampler
        if not drop_last and total and hasattr(whole, "__len__"):
            self._remainder = len(whole) % total
        is_sharded = is_instance(whole, "datasets", "IterableDataset") and whole.n_shards >= ranks
        if is_as_stock and is_sharded and not split:
            return {"dataset": whole.shard(num_shards=ranks, index=rank), "get_sampler": type(None)}
        if sampling.is_stream:
            shard = IterableDatasetShard(whole, batch_size, drop_last, ranks, rank, split)
            batches = BatchSampler(itertools.count(), size, drop_last)
            batching = {"batch_size": size, "batch_sampler": batches}
            # Accelerate asks a loader for its sampler when it saves such a dataset.
            return {"dataset": shard, **batching, "get_sampler": type(None)}
        if hasattr(whole, "generator") and not is_as_stock:
            self.seed = _agreed_seed(sampling, accelerator)
        even = accelerator.even_batches
        return {"batch_sampler": BatchSamplerShard(self._whole, ranks, rank, split, even)}

    def _set_epoch(self, epoch: int, dataset: Any) -> None:
        for listener in self._whole, self._sampler, dataset:
            if hasattr(listener, "set_epoch"):
                listener.set_epoch(epoch)
        if self._common_generator:
            synchronize_rng_states(["generator"], self._common_generator)
        elif self.seed is not None and isinstance(self._sampler, DistributedSampler):
            self._sampler.seed = self.seed
        elif self.seed is not None:
            self._sampler.generator = torch.Generator().manual_seed(mix(self.seed, epoch))


@dataclass(eq=False)
class _Report:
    """What Accelerate's GradientState reads from the active loader."""

    remainder: int
    """How many of the last step's gathered samples are real, if all padding comes after them."""
    padding: int
    """How many of the last ranks end with a sample that is padding."""
    end_of_dataloader: bool = False


def _drop_padding_from_metrics(accelerator: Any) -> None:
    """Accelerate cuts padding off the end of what it gathers, but ours ends each rank's part."""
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


def _check_supported(sampling: Sampling, accelerator: Any) -> None:
    # Accelerate has this only from 1.10 on.
    parallelism = getattr(accelerator, "parallelism_config", None)
    if parallelism and parallelism.non_data_parallel_size > 1:
        raise InvalidArgument("Potluck supports only data parallelism under Accelerate")
    if accelerator.distributed_type in ("XLA", "MEGATRON_LM"):
        raise InvalidArgument(f"Potluck does not support {accelerator.distributed_type}")
    if accelerator.num_processes == 1:
        return
    if sampling.order == "latest":
        raise InvalidArgument(
            "an order='latest' stream cannot be sharded. Leave it out of prepare(), and give "
            "each rank a share name of its own"
        )
    dispatches = accelerator.dispatch_batches
    if dispatches or (dispatches is None and sampling.is_stream):
        raise InvalidArgument(
            "Potluck does not send batches from one rank to the others. Set "
            "DataLoaderConfiguration(dispatch_batches=False), and each rank keeps its own part"
        )


def _stock_generator(accelerator: Any) -> Any:
    """The generator that Accelerate gives a sampler without one. Only newer versions seed it."""
    indices: Any = range(accelerator.num_processes)
    stock = torch.utils.data.DataLoader(indices, sampler=(sampler := RandomSampler(indices)))
    prepare_data_loader(stock, num_processes=len(indices), process_index=accelerator.process_index)
    return sampler.generator


def _agreed_seed(sampling: Sampling, accelerator: Any) -> int:
    generator = sampling.generator or torch.default_generator
    # Accelerate has `data_seed` only from 1.1 on.
    data_seed = getattr(accelerator.dataloader_config, "data_seed", None)
    choices = sampling.seed, data_seed, generator.initial_seed()
    own = next(seed for seed in choices if seed is not None)
    return int(broadcast_object_list([own % 2**62])[0])


def _keep_when_skipping(accelerator: Any) -> None:
    """Keeps `skip_first_batches` from making a stock loader. `load_state` has resumed this one."""
    stock, accelerator_ref = type(accelerator).skip_first_batches, weakref.ref(accelerator)

    def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
        if not isinstance(getattr(dataloader, "_prepared", None), Accelerate):
            return stock(accelerator_ref(), dataloader, num_batches)
        if num_batches and not dataloader._describe_position().is_mid_pass:
            raise InvalidArgument(f"this loader has no unfinished pass loaded. {SKIPPING_ADVICE}")
        return dataloader

    accelerator.skip_first_batches = skip_first_batches
