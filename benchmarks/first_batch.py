"""How long the first batch of a dataset of many Python objects takes, against torch's loader.

Each trial is a new process that builds the dataset, and then times the making of a loader and its
first batch. With `share=`, that includes the fingerprint and the start of a hub.

    python benchmarks/first_batch.py
"""

import argparse
import dataclasses
import gc
import logging
import multiprocessing
import os
import statistics
import time

import torch

from potluck import DataLoader
from potluck._fingerprint import fingerprint


@dataclasses.dataclass
class Record:
    path: str
    label: int
    weight: float


ROWS = {
    "objects": Record,
    "dicts": lambda path, label, weight: {"path": path, "label": label, "weight": weight},
    "tuples": lambda *fields: fields,
}
LOADERS = {
    "torch": lambda dataset, **options: torch.utils.data.DataLoader(dataset, **options),
    "Potluck": lambda dataset, **options: DataLoader(dataset, **options),
    "with share=": lambda dataset, **options: DataLoader(
        dataset, share=f"first-batch-{os.getpid()}", **options
    ),
}


class Catalogue:
    def __init__(self, make_row, length):
        self.rows = [make_row(f"/data/{n:08d}.jpg", n % 1000, n / length) for n in range(length)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.full((16,), index), len(repr(self.rows[index]))


def trial(kind, contender, options, answer):
    dataset = Catalogue(ROWS[kind], options.rows)
    # A full collection is due after so many allocations, and would fall into some trials only.
    gc.collect()
    began = time.perf_counter()
    if contender in LOADERS:
        loader = LOADERS[contender](
            dataset, batch_size=64, shuffle=True, num_workers=options.workers
        )
        batches = iter(loader)
        next(batches)
    else:
        fingerprint(dataset, config_reads=frozenset())
    answer.send(time.perf_counter() - began)


def measure(kind, contender, options):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=trial, args=(kind, contender, options, sender))
    process.start()
    sender.close()
    seconds = receiver.recv()
    process.join()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--trials", type=int, default=7)
    options = parser.parse_args()
    if min(options.rows, options.trials) < 1:
        parser.error("--rows and --trials must be 1 or more")
    multiprocessing.set_start_method("fork")
    logging.getLogger("potluck").setLevel(logging.WARNING)

    contenders = [*LOADERS, "its fingerprint"]
    print(f"| {options.rows:,} rows, ms | {' | '.join(contenders)} | share= over torch |")
    print("|---|" + "--:|" * (len(contenders) + 1))
    for kind in ROWS:
        rounds = [
            {contender: measure(kind, contender, options) for contender in contenders}
            for _ in range(options.trials)
        ]
        medians = [statistics.median(each[name] for each in rounds) for name in contenders]
        ratio = statistics.median(each["with share="] / each["torch"] for each in rounds)
        cells = " | ".join(f"{1e3 * seconds:.0f}" for seconds in medians)
        print(f"| {kind} | {cells} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
