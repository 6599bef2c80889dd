"""A script with a Lightning data module that knows nothing of Potluck."""

import lightning
import torch
from torch.utils.data import DataLoader, Dataset

from jobs.sweep import EPOCHS, ROWS, count_call, meet, parser


class Points(Dataset):
    def __init__(self, folder, transform):
        self.folder, self.transform = folder, transform

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        count_call(self.folder)
        return self.transform(torch.tensor([index / ROWS]))


class Data(lightning.LightningDataModule):
    def __init__(self, folder, batch_size, noise=0.1):
        super().__init__()
        self.save_hyperparameters()

    def jitter(self, point):
        return point + self.hparams.noise * torch.randn(1)

    def setup(self, stage):
        self.points = Points(self.hparams.folder, self.jitter)

    def train_dataloader(self):
        return DataLoader(self.points, self.hparams.batch_size, shuffle=True, num_workers=1)


class Model(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.layer, self.lr = torch.nn.Linear(1, 1), lr

    def training_step(self, batch):
        meet(args.folder, "began")
        return self.layer(batch).square().mean()

    def on_train_end(self):
        meet(args.folder, "ended")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


if __name__ == "__main__":
    args = parser.parse_args()
    lightning.seed_everything(42, workers=True)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, barebones=True)
    trainer.fit(Model(args.lr), Data(args.folder, args.batch_size))
