"""How long a later pass over many small arrays takes to begin, against torch's loader.

A shared loader takes the dataset's fingerprint before each pass, which reads every array. The time
runs from `iter()` to the first batch. The loaders take turns, and their first passes do not count.

    python benchmarks/later_passes.py
"""

import argparse
import logging
import multiprocessing
import os
import statistics
import time

import numpy as np
import torch

from potluck import DataLoader

ROWS = {
    "arrays": lambda _: np.random.rand(16),
    "dicts of an array and a label": lambda n: {"x": np.random.rand(16), "y": n},
    "tensors": lambda _: torch.rand(16),
}


def seconds_to_begin(loader):
    began = time.perf_counter()
    batches = iter(loader)
    next(batches)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--passes", type=int, default=15)
    options = parser.parse_args()
    if min(options.rows, options.passes) < 1:
        parser.error("--rows and --passes must be 1 or more")
    multiprocessing.set_start_method("fork")
    logging.getLogger("potluck").setLevel(logging.WARNING)

    print(f"| {options.rows:,} rows, ms | torch | with share= | ratio |\n|---|--:|--:|--:|")
    for kind, make_row in ROWS.items():
        rows = [make_row(n) for n in range(options.rows)]
        stock = torch.utils.data.DataLoader(rows, 256, True, num_workers=2)
        with DataLoader(rows, 256, True, num_workers=2, share=f"later-{os.getpid()}") as shared:
            rounds = [
                list(map(seconds_to_begin, [stock, shared])) for _ in range(options.passes + 1)
            ]
        theirs, ours = map(statistics.median, zip(*rounds[1:], strict=True))
        print(f"| {kind} | {theirs * 1e3:.0f} | {ours * 1e3:.0f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
