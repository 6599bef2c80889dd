"""A Lightning script that knows nothing of Potluck, and has Lightning start its second rank."""

import json
import sys
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader

from jobs.common import BATCH, Numbers, loss_of, pairs


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def train_dataloader(self):
        return DataLoader(Numbers(), BATCH, shuffle=True, num_workers=1)

    def training_step(self, batch):
        self.seen += pairs(batch)
        return loss_of(self.layer, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)

    def on_train_end(self):
        Path(sys.argv[1], f"report-{self.global_rank}.json").write_text(json.dumps(self.seen))


if __name__ == "__main__":
    lightning.seed_everything(5, workers=True)
    options = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "barebones": True}
    lightning.Trainer(strategy=sys.argv[2], **options).fit(Model())
