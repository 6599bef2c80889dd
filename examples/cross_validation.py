"""Five-fold cross-validation, with one process for each fold.

    python examples/cross_validation.py

Each fold trains on a `Subset` of one dataset. The folds share the samples that they have in
common, and none ever receives a sample that it holds out.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from stripes import CLASSES, SIDE, Stripes
from torch.utils.data import Subset

from potluck import DataLoader

FOLDS, SAMPLES, EPOCHS = 5, 2000, 3


def train_fold(fold, everyone):
    torch.set_num_threads(1)
    dataset = Stripes(SAMPLES)
    held_out = range(fold * SAMPLES // FOLDS, (fold + 1) * SAMPLES // FOLDS)
    training = Subset(dataset, [index for index in range(SAMPLES) if index not in held_out])
    model = torch.nn.Linear(SIDE * SIDE, CLASSES)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    with DataLoader(training, 32, shuffle=True, num_workers=1, share="folds") as loader:
        # Jobs share only while they run at the same time. These are short, so start together.
        everyone.wait()
        for _ in range(EPOCHS):
            for inputs, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
        stats = loader.stats()
    validation = DataLoader(Subset(dataset, held_out), 100)
    correct = sum(int((model(inputs).argmax(1) == labels).sum()) for inputs, labels in validation)
    return correct / len(held_out), stats.hits / stats.delivered


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    with fork.Manager() as manager, ProcessPoolExecutor(FOLDS, fork) as pool:
        results = pool.map(train_fold, range(FOLDS), [manager.Barrier(FOLDS)] * FOLDS)
        for fold, (accuracy, shared) in enumerate(results):
            print(f"fold {fold}: accuracy {accuracy:.2f}, {shared:.0%} prepared for another fold")
