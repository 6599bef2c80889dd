"""What order="any" costs in test accuracy, against a fresh shuffle each epoch.

Trainers of one speed at different offsets cut the data into segments, and a pass is then
reshuffled only within each. For each seed, one small network is trained on Fashion-MNIST twice
from the same weights: with `seed=`, and under order="any" with companions spread evenly over
the epoch. The companions only read. They are stepped in this process, at the trainer's pace.

    apt install dataset-fashion-mnist
    python benchmarks/order_price.py
"""

import argparse
import contextlib
import gzip
import logging
import math
import os
import statistics
from pathlib import Path

import numpy as np
import torch

from potluck import DataLoader

COMPANION_BATCH = 256


class FashionMnist:
    def __init__(self, folder, split):
        def read(kind, header):
            packed = (folder / f"{split}-{kind}-ubyte.gz").read_bytes()
            return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header).copy()

        self.images = read("images-idx3", 16).reshape(-1, 784)
        self.labels = read("labels-idx1", 8).astype(np.int64)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index], self.labels[index]


class Company:
    """Loaders that join one after another, and then each read as many samples as the trainer."""

    def __init__(self, loaders, stagger):
        self._readers, self._owed = [], 0
        for loader in loaders:
            self._readers.append(self._forever(loader))
            self.keep_up(stagger)

    @staticmethod
    def _forever(loader):
        while True:
            yield from loader

    def keep_up(self, samples):
        steps, self._owed = divmod(self._owed + samples, COMPANION_BATCH)
        for reader in self._readers * steps:
            next(reader)


def normalized(images):
    return images / 127.5 - 1


def train(loader, company, test, seed, epochs):
    """Returns the test accuracy in percent."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(784, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step, steps = 0, epochs * len(loader)
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / steps)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(normalized(images)), labels).backward()
            optimizer.step()
            company.keep_up(len(labels))
            step += 1
    guesses = model(normalized(torch.from_numpy(test.images))).argmax(1).numpy()
    return 100 * float(np.mean(guesses == test.labels))


def fresh_shuffle(data, test, seed, options):
    with DataLoader(data, options.batch_size, shuffle=True, seed=seed) as loader:
        return train(loader, Company([], 0), test, seed, options.epochs), loader.stats()


def any_order(data, test, seed, options):
    with contextlib.ExitStack() as stack:

        def join(batch_size, num_workers=0):
            loader = DataLoader(
                data,
                batch_size,
                shuffle=True,
                num_workers=num_workers,
                share=f"order-price-{os.getpid()}-{seed}",
                window=options.window,
            )
            return stack.enter_context(loader)

        torch.manual_seed(seed)
        others = [join(COMPANION_BATCH, int(n == 0)) for n in range(options.trainers - 1)]
        company = Company(others, len(data) // options.trainers)
        loader = join(options.batch_size)
        return train(loader, company, test, seed, options.epochs), loader.stats()


def mean_and_error(values):
    error = statistics.stdev(values) / math.sqrt(len(values))
    return f"{statistics.mean(values):.2f} ± {error:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--trainers", type=int, default=8)
    parser.add_argument("--window", default="2MiB", help="small, as it is beside real data")
    options = parser.parse_args()
    if min(options.seeds, options.epochs, options.trainers) < 2:
        parser.error("--seeds, --epochs and --trainers must be 2 or more")
    torch.set_num_threads(1)
    logging.getLogger("potluck").setLevel(logging.WARNING)
    data, test = FashionMnist(options.data, "train"), FashionMnist(options.data, "t10k")

    fresh, shared = [], []
    for seed in range(options.seeds):
        fresh.append(fresh_shuffle(data, test, seed, options))
        shared.append(any_order(data, test, seed, options))
        print(f"seed {seed}: fresh {fresh[-1][0]:.2f}, any {shared[-1][0]:.2f}", flush=True)

    print("\n| order | test accuracy, % | correlation | prepared for others |\n|---|---|---|---|")
    for name, runs in (("fresh shuffle", fresh), (f"any, {options.trainers} trainers", shared)):
        accuracy = mean_and_error([accuracy for accuracy, _ in runs])
        correlation = statistics.mean(stats.correlation for _, stats in runs)
        hits = statistics.mean(stats.hits / stats.delivered for _, stats in runs)
        print(f"| {name} | {accuracy} | {correlation:.2f} | {hits:.0%} |")
    differences = [one[0] - other[0] for one, other in zip(shared, fresh, strict=True)]
    print(f"\nany - fresh: {mean_and_error(differences)} points (mean ± standard error)")


if __name__ == "__main__":
    main()
