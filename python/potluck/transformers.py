"""The Hugging Face Trainer, reading its training data through Potluck."""

from functools import partial
from typing import Any

import transformers
from transformers.trainer_utils import seed_worker

from potluck._frameworks import checkpoints
from potluck._loader.arguments import is_stream
from potluck._loader.loader import DataLoader
from potluck._support.loaded import is_instance
from potluck.errors import InvalidArgument

__all__ = ["Trainer"]

_OPTIONS = ("share", "order", "seed", "window", "fingerprint", "on_error")


class Trainer(transformers.Trainer):
    """Takes `transformers.Trainer`'s arguments, and these of `potluck.DataLoader`:
    `share`, `order`, `seed`, `window`, `fingerprint` and `on_error`.

    To extend another trainer, list this one first: `class Mine(Trainer, Seq2SeqTrainer)`.
    It needs a release of transformers whose Trainer has `get_resumed_dataloader`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            raise ImportError(
                f"transformers {transformers.__version__} is too old: its Trainer cannot resume "
                "without replacing the loader"
            )
        self._loader_options = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
        self._resumed_from: str | None = None
        super().__init__(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader[Any]:
        dataset: Any = self.train_dataset
        args, collate = self.args, self.data_collator
        if dataset is None:
            raise InvalidArgument("training needs a train_dataset")
        if args.train_sampling_strategy == "batch_rebalance":
            raise InvalidArgument("Potluck does not support the batch_rebalance strategy")
        if is_instance(dataset, "datasets", "Dataset"):
            dataset = self._remove_unused_columns(dataset, description="Training")
        else:
            collate = self._get_collator_with_removed_columns(collate, description="Training")
        loader: DataLoader[Any] = DataLoader(
            dataset,
            self._train_batch_size,
            sampler=None if is_stream(dataset) else self._get_train_sampler(dataset),
            num_workers=args.dataloader_num_workers,
            collate_fn=collate,
            pin_memory=args.dataloader_pin_memory,
            drop_last=args.dataloader_drop_last,
            worker_init_fn=partial(
                seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index
            ),
            multiprocessing_context=args.dataloader_multiprocessing_context,
            prefetch_factor=args.dataloader_prefetch_factor,
            persistent_workers=args.dataloader_persistent_workers,
            in_order=args.dataloader_in_order,
            **self._loader_options,
        )
        self.accelerator.prepare(loader)
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, DataLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        assert self._resumed_from
        checkpoints.load(dataloader, self.accelerator, self._resumed_from, 0)
        if not dataloader._describe_position().is_mid_pass:
            raise InvalidArgument(
                f"{self._resumed_from} holds no unfinished pass of a Potluck loader. Set "
                "ignore_data_skip=True to begin the epoch again"
            )
        return dataloader

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        self._resumed_from = resume_from_checkpoint
        return super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )

    def _save_rng_state(self, output_dir: str) -> None:
        # Every rank calls this method, and does so before older checkpoints are deleted.
        super()._save_rng_state(output_dir)
        if isinstance(loader := self.callback_handler.train_dataloader, DataLoader):
            checkpoints.save(loader, self.accelerator, output_dir, 0)
