"""A Potluck trainer that can reach its feed only over TCP."""

import os
import secrets
from dataclasses import replace

from .. import datasets
from . import potluck_local

TRAINERS_HOLD_DATA = True
_ENDPOINT = "127.0.0.1:29600"
_TOKEN = secrets.token_hex(16)


def serve(job, announce):
    os.environ["POTLUCK_TOKEN"] = _TOKEN
    endpoint = f"{_ENDPOINT},is_host=true"
    loader = potluck_local.open_loader(job, datasets.build(job), 0, endpoint=endpoint)
    batches = iter(loader)
    next(batches)
    announce()
    return loader, batches


def open_loader(job, dataset, number):
    os.environ |= {"POTLUCK_TOKEN": _TOKEN, "POTLUCK_DIR": str(job.scratch / "remote")}
    endpoint = f"{_ENDPOINT},is_host=false"
    return potluck_local.open_loader(replace(job, setting=0), dataset, number, endpoint=endpoint)
