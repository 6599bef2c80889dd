"""Potluck on one host, with torch's arguments and its own defaults."""

import warnings

import potluck

from .torch_loader import arguments

TRAINERS_HOLD_DATA = True

warnings.filterwarnings("error", "share=.* has no effect")


def open_loader(job, dataset, _number, **options):
    if job.window:
        options["window"] = job.window
    share = "bench" if job.shared else None
    return potluck.DataLoader(dataset, share=share, **arguments(job), **options)
