"""An Optuna sweep over learning rate and batch size, whose trials prepare their samples together.

Trials share only while they run at the same time, so they run in several processes. A pruned trial
closes its loaders and the others carry on.

    python examples/optuna_sweep.py
"""

import multiprocessing
import tempfile

import optuna
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage
from stripes import CLASSES, SIDE, Stripes

from potluck import DataLoader

PROCESSES, TRIALS_EACH, EPOCHS = 3, 4, 4


def accuracy(model, loader):
    with torch.no_grad():
        right = sum((model(images).argmax(1) == labels).sum().item() for images, labels in loader)
    return right / len(loader.dataset)


def objective(trial):
    rate = trial.suggest_float("learning_rate", 1e-5, 1e-1, log=True)
    batch_size = trial.suggest_categorical("batch_size", [16, 32, 64])
    model = torch.nn.Linear(SIDE * SIDE, CLASSES)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    # The batch size is each trial's own. What they share is `dataset[i]`.
    train = DataLoader(Stripes(1024), batch_size, shuffle=True, num_workers=1, share="sweep")
    valid = DataLoader(Stripes(256, augment=False), 128, num_workers=1, share="sweep-valid")
    with train, valid:
        for epoch in range(EPOCHS):
            for images, labels in train:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
            score, stats = accuracy(model, valid), train.stats()
            trial.set_user_attr("shared", stats.hits / stats.delivered)
            trial.report(score, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
    return score


def open_study(journal, seed=None):
    return optuna.create_study(
        study_name="stripes",
        storage=JournalStorage(JournalFileBackend(journal)),
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
        direction="maximize",
        load_if_exists=True,
    )


def search(journal, seed):
    torch.set_num_threads(1)
    open_study(journal, seed).optimize(objective, n_trials=TRIALS_EACH)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        journal = f"{folder}/journal.log"
        study = open_study(journal)
        # Not a Pool: its processes are daemons, which may not start workers.
        searchers = [
            multiprocessing.Process(target=search, args=(journal, n)) for n in range(PROCESSES)
        ]
        for searcher in searchers:
            searcher.start()
        for searcher in searchers:
            searcher.join()
        for trial in study.trials:
            shared = trial.user_attrs["shared"]
            print(f"{trial.state.name:8} {shared:4.0%} prepared for others  {trial.params}")
        print(f"best accuracy {study.best_value:.2f}")
