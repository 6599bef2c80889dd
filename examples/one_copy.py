"""Trials that run side by side, and hold their large array once between them.

    python examples/one_copy.py [MEGABYTES]

One trial computes the array while the others wait. Each then maps the cache's copy, and needs
memory only for the pages that it writes to.
"""

import multiprocessing
import sys
from pathlib import Path

import numpy as np

import potluck

TRIALS, FEATURES = 8, 256


@potluck.cache
def load(megabytes):
    """Stands in for reading and preparing a dataset that fills much of the memory."""
    rows = megabytes * 10**6 // (4 * FEATURES)
    return np.random.default_rng(0).random((rows, FEATURES), np.float32)


def proportional_bytes():
    """This process's memory, where a page that N processes share counts as 1/N of a page."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))


def trial(number, megabytes, all_loaded, results):
    before = proportional_bytes()
    features = load(megabytes)
    # No other trial sees this, and neither does the cache.
    features[:100] *= number
    mean = float(features.mean())
    all_loaded.wait()
    results.put((mean, proportional_bytes() - before))
    all_loaded.wait()


def main(megabytes=2000):
    all_loaded, results = multiprocessing.Barrier(TRIALS), multiprocessing.SimpleQueue()
    trials = [
        multiprocessing.Process(target=trial, args=(number, megabytes, all_loaded, results))
        for number in range(TRIALS)
    ]
    for process in trials:
        process.start()
    means, sizes = zip(*(results.get() for _ in trials), strict=True)
    for process in trials:
        process.join()
    print(f"{len(set(means))} trials each changed their own {megabytes} MB")
    print(f"together they held {sum(sizes) / 1e6:.0f} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
