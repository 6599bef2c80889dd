import torch
import transformers

import potluck.transformers
from jobs.common import BATCH, Numbers, job, pairs, refusal
from potluck import DataLoader


class Recording:
    def training_step(self, model, batch, *rest):
        self.epochs.setdefault(int(self.state.epoch), []).extend(pairs(batch))
        tokens = batch["index"][:, None].repeat(1, 3)
        return super().training_step(model, {"input_ids": tokens, "labels": tokens}, *rest)


class Adapted(Recording, potluck.transformers.Trainer):
    pass


class Unadapted(Recording, transformers.Trainer):
    pass


class Stock(Recording, transformers.Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(DataLoader(self.train_dataset, BATCH, shuffle=True))


def train(kind, folder, resumes, ignore_data_skip=False, **options):
    """Two epochs, with a checkpoint after every two batches."""
    config = transformers.GPT2Config(vocab_size=64, n_positions=4, n_embd=8, n_layer=1, n_head=1)
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=2,
        save_steps=1,
        dataloader_num_workers=1,
        remove_unused_columns=False,
        ignore_data_skip=ignore_data_skip,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = kind(model, arguments, torch.utils.data.default_collate, Numbers(), **options)
    trainer.epochs = {}
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-1") if resumes else None)
    trainer.accelerator.wait_for_everyone()
    return list(trainer.epochs.values())


with job() as (folder, report):
    for order, options in {"any": {"share": "job"}, "fixed": {"seed": 3}}.items():
        report[order] = train(Adapted, folder / order, resumes=False, **options)
        report[f"{order} resumed"] = train(Adapted, folder / order, resumes=True, **options)
    for name, kind in {"adapted": Adapted, "unadapted": Unadapted}.items():
        report[name] = train(kind, folder / name, resumes=False)
    report["stock"] = refusal(lambda: train(Stock, folder / "any", resumes=True))
    # A stock trainer's checkpoint holds no state of a loader.
    report["foreign"] = refusal(lambda: train(Adapted, folder / "unadapted", resumes=True))
    report["begun again"] = train(Adapted, folder / "unadapted", True, ignore_data_skip=True)
