import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from jobs.common import BATCH, Numbers, Stream, job, loss_of, pairs
from potluck import DataLoader

DEVICES = int(os.getenv("WORLD_SIZE", 1))
HARDWARE = {"accelerator": "cpu", "devices": DEVICES, "strategy": "ddp" if DEVICES > 1 else "auto"}
ORDERS = {"any": {"share": "job"}, "fixed": {"share": "job", "seed": 3}}


def shuffling(**options):
    return DataLoader(Numbers(), BATCH, shuffle=True, num_workers=1, **options)


class Model(lightning.LightningModule):
    def __init__(self, **options):
        super().__init__()
        self.layer, self.options, self.epochs = torch.nn.Linear(1, 1), options, {}

    def train_dataloader(self):
        return shuffling(**self.options)

    def training_step(self, batch, _):
        assert type(self.trainer.train_dataloader) is DataLoader
        self.epochs.setdefault(self.current_epoch, []).extend(pairs(batch))
        return loss_of(self.layer, batch)

    def predict_step(self, batch):
        return batch["index"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def trainer(folder, **options):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=2)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(max_epochs=2, callbacks=[saver], **HARDWARE, **quiet, **options)


def fit(folder, options, resume_at=None, in_hook=False, **limits):
    model, loader = Model(**options), None
    if not in_hook:
        loader, model.train_dataloader = shuffling(**options), None
    checkpoint = resume_at and folder / f"step={resume_at}.ckpt"
    trainer(folder, **limits).fit(model, loader, ckpt_path=checkpoint, weights_only=True)
    return list(model.epochs.values())


def fit_stream(folder, resume_at=None):
    model = Model()
    model.train_dataloader = lambda: DataLoader(Stream(), BATCH, num_workers=1)
    checkpoint = resume_at and folder / f"step={resume_at}.ckpt"
    trainer(folder).fit(model, ckpt_path=checkpoint, weights_only=True)
    return [[index for index, _ in epoch] for epoch in model.epochs.values()]


def with_fabric(folder, options, resumes):
    fabric = lightning.Fabric(**HARDWARE)
    fabric.launch()
    loader = fabric.setup_dataloaders(shuffling(**options))
    state, epochs = {"loader": loader}, []
    if resumes:
        fabric.load(folder / "fabric.ckpt", state, weights_only=True)
    for epoch in range(1 if resumes else 0, 3):
        epochs.append([])
        for step, batch in enumerate(loader, 1):
            epochs[-1] += pairs(batch)
            if (epoch, step) == (1, 2) and not resumes:
                fabric.save(folder / "fabric.ckpt", state)
    return epochs


with job() as (folder, report):
    lightning.seed_everything(1, workers=True)
    for order, options in ORDERS.items():
        report[order] = fit(folder / order, options, in_hook=order == "fixed")
        report[f"{order} resumed"] = fit(folder / order, options, 2, in_hook=order == "fixed")
    for order, options in {"any": {"share": "fabric"}, "fixed": {"seed": 3}}.items():
        report[f"fabric {order}"] = with_fabric(folder, options, resumes=False)
        report[f"fabric {order} resumed"] = with_fabric(folder, options, resumes=True)
    report["stream"] = [fit_stream(folder / "stream", step) for step in (None, 2)]
    fit(folder / "limited", {}, limit_train_batches=8 // DEVICES)
    report["limited"] = fit(folder / "limited", {}, 8 // DEVICES, limit_train_batches=8 // DEVICES)
    ordered = DataLoader(Numbers(), BATCH, num_workers=1, share="job")
    report["predicted"] = [i for batch in trainer(folder).predict(Model(), ordered) for i in batch]
    if int(os.getenv("RANK", 0)) == 0:
        report["lone state"] = shuffling().state_dict()
