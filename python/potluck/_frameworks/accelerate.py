"""Does for a loader what `accelerator.prepare` does by replacing it: shards, moves and reports."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from accelerate.state import GradientState
from accelerate.utils import broadcast_object_list, send_to_device

from potluck._frameworks import checkpoints
from potluck._frameworks.callers import SKIPPING_ADVICE
from potluck._loader import base, sampling
from potluck._loader.arguments import is_stream
from potluck._log import warn
from potluck.errors import InvalidArgument

_NOTHING = object()


class Prepared:
    """What a loader keeps of the accelerator that prepared it. Making one shards the loader."""

    def __init__(self, loader: Any, accelerator: Any, device_placement: bool | None) -> None:
        _check_supported(loader, accelerator)
        if device_placement is None:
            device_placement = accelerator.device_placement
        moves = device_placement and loader._output == "torch"
        self._device = accelerator.device if moves else None
        self._non_blocking = accelerator.non_blocking
        self.seed: int | None = None
        """The ranks shuffle by it, so that their shards fit together."""
        self.state_before_lookahead: dict[str, Any] | None = None
        self._sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        self._remainder = -1
        self._padding = 0

        size = getattr(loader.batch_sampler, "batch_size", loader.batch_size)
        ranks = 1 if accelerator.split_batches else accelerator.num_processes
        loader.total_batch_size = size and size * ranks
        if hasattr(loader.dataset, "__len__"):
            loader.total_dataset_length = len(loader.dataset)
        if accelerator.num_processes > 1:
            self._shard(loader, accelerator)
        _add_checkpoint_hooks(loader, accelerator)
        _keep_when_skipping(accelerator)

    def _shard(self, loader: Any, accelerator: Any) -> None:
        ranks, rank = accelerator.num_processes, accelerator.process_index
        split = accelerator.split_batches
        sampler, size, drop_last = sampling.batching(loader)
        drop_last = getattr(loader.batch_sampler, "drop_last", drop_last)
        if split and size % ranks and sampler is not None:
            raise InvalidArgument(f"split_batches needs a batch_size that {ranks} divides")
        # Through `vars`, because torch forbids assigning these.
        replaced = vars(loader)

        if isinstance(self._sampler, base.DistributedSampler):
            return
        if sampling.is_uniform_shuffle(loader) and len(sampler) == len(loader.dataset):
            # The one sharding that keeps order="any", and can resume at another world size.
            self.seed = _agreed_seed(loader, accelerator)
            shard: Any = base.DistributedSampler(loader.dataset, ranks, rank, drop_last=drop_last)
            self._sampler = replaced["sampler"] = shard
            if loader.batch_sampler is not None:
                size = size // ranks if split else size
                replaced["batch_sampler"] = base.BatchSampler(shard, size, drop_last)
            self._padding = 0 if drop_last else shard.total_size - len(loader.dataset)
            return
        if loader._order == "any" or loader.batch_sampler is None:
            raise InvalidArgument(
                "Potluck cannot shard this sampler for Accelerate. Pass a DistributedSampler"
            )

        if is_stream(loader.dataset):
            whole = loader.dataset
            replaced["dataset"] = IterableDatasetShard(whole, size, drop_last, ranks, rank, split)
            if split:
                replaced["batch_size"] = size // ranks
            # Accelerate asks a loader for this when it saves such a dataset.
            loader.get_sampler = type(None)
        else:
            whole = self._sampler
            if hasattr(whole, "generator"):
                self.seed = _agreed_seed(loader, accelerator)
            replaced["batch_sampler"] = BatchSamplerShard(
                loader.batch_sampler, ranks, rank, split, accelerator.even_batches
            )
        if not drop_last and loader.total_batch_size and hasattr(whole, "__len__"):
            self._remainder = len(whole) % loader.total_batch_size

    def _set_epoch(self, loader: Any) -> None:
        number = loader._engine.epochs.number
        loader.set_epoch(number)
        unsharded = getattr(loader.batch_sampler, "batch_sampler", None)
        for listener in (unsharded, self._sampler, loader.dataset):
            if hasattr(listener, "set_epoch"):
                listener.set_epoch(number)  # type: ignore[union-attr]
        if self.seed is not None and isinstance(self._sampler, base.DistributedSampler):
            self._sampler.seed = self.seed
        elif self.seed is not None:
            self._sampler.generator = torch.Generator().manual_seed(sampling.mix(self.seed, number))

    def run(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """One pass, whose last batch is announced to gradient accumulation and to metrics."""
        self._set_epoch(loader)
        report, gradients = _Report(self._remainder, self._padding), GradientState()
        gradients._add_dataloader(report)
        try:
            for batch, report.end_of_dataloader in self._marking_last(loader, batches):
                if self._device is not None:
                    batch = send_to_device(batch, self._device, non_blocking=self._non_blocking)
                yield batch
        finally:
            gradients._remove_dataloader(report)

    def _marking_last(self, loader: Any, batches: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
        self.state_before_lookahead = None
        if not is_stream(loader.dataset) or loader._order == "latest":
            for batch in batches:
                yield batch, loader._engine.epochs.current.is_complete
            return
        # Only reading on shows where a stream ends. The batch read ahead is not yet delivered.
        batch = next(batches, _NOTHING)
        while batch is not _NOTHING:
            self.state_before_lookahead = None
            state, following = loader.state_dict(), next(batches, _NOTHING)
            self.state_before_lookahead = None if following is _NOTHING else state
            yield batch, following is _NOTHING
            batch = following


class _Report:
    """What Accelerate's GradientState reads from the active loader."""

    def __init__(self, remainder: int, padding: int) -> None:
        self.end_of_dataloader = False
        self._remainder, self._padding = remainder, padding

    @property
    def remainder(self) -> int:
        """How many of the last step's gathered samples are no padding, if they come first."""
        if self._padding:
            warn(
                f"gather_for_metrics keeps the padding of a shuffled loader: {self._padding} of "
                "its samples count twice. Evaluate with shuffle=False"
            )
            self._padding = 0
        return max(self._remainder, 0)


def _check_supported(loader: Any, accelerator: Any) -> None:
    parallelism = accelerator.parallelism_config
    if parallelism and parallelism.non_data_parallel_size > 1:
        raise InvalidArgument("Potluck supports only data parallelism under Accelerate")
    if accelerator.distributed_type in ("XLA", "MEGATRON_LM"):
        raise InvalidArgument(f"Potluck does not support {accelerator.distributed_type}")
    if accelerator.num_processes == 1:
        return
    if loader._order == "latest":
        raise InvalidArgument(
            "an order='latest' stream cannot be sharded. Leave it out of prepare(), and give "
            "each rank a share name of its own"
        )
    dispatches = accelerator.dispatch_batches
    if dispatches or (dispatches is None and is_stream(loader.dataset)):
        raise InvalidArgument(
            "Potluck does not send batches from one rank to the others. Set "
            "DataLoaderConfiguration(dispatch_batches=False), and each rank keeps its own part"
        )


def _agreed_seed(loader: Any, accelerator: Any) -> int:
    generator = sampling.generator_of(loader) or torch.default_generator
    choices = loader.seed, accelerator.dataloader_config.data_seed, generator.initial_seed()
    own = next(seed for seed in choices if seed is not None)
    return int(broadcast_object_list([own % 2**62])[0])


def _add_checkpoint_hooks(loader: Any, accelerator: Any) -> None:
    loader_ref, accelerator_ref = weakref.ref(loader), weakref.ref(accelerator)

    def hook(action: Any) -> Any:
        def run(*arguments: Any) -> None:
            owner: Any = accelerator_ref()
            if (held := loader_ref()) in owner._dataloaders:
                action(held, owner, arguments[-1], owner._dataloaders.index(held))

        return run

    accelerator.register_save_state_pre_hook(hook(checkpoints.save))
    accelerator.register_load_state_pre_hook(hook(checkpoints.load))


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
