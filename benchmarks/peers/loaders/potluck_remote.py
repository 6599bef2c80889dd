"""A Potluck trainer that can reach its feed only over TCP."""

import json
import os
import secrets
import subprocess
import sys
import time
from dataclasses import replace

from potluck._commands import lend

from .. import datasets
from ..job import READY_SHAPES
from . import potluck_local

TRAINERS_HOLD_DATA = True
_ENDPOINT = "127.0.0.1:29600"
_TOKEN = secrets.token_hex(16)


def build():
    return datasets.ReadyBatches(READY_SHAPES["large"])


def serve(job, announce):
    """A host that only prepares samples, as tf.data's workers do."""
    os.environ["POTLUCK_TOKEN"] = _TOKEN
    options = ["--endpoint", f"{_ENDPOINT},is_host=true", "--workers", str(job.setting)]
    announce()
    lend.main([f"{__name__}:build", *options])


def open_loader(job, dataset, number):
    os.environ |= {"POTLUCK_TOKEN": _TOKEN, "POTLUCK_DIR": str(job.scratch / "remote")}
    endpoint = f"{_ENDPOINT},is_host=false"
    # With no worker anywhere, the trainer would prepare the samples itself.
    loader = potluck_local.open_loader(replace(job, setting=0), dataset, number, endpoint=endpoint)
    next(iter(loader))
    while not _has_workers():
        time.sleep(0.02)
    return loader


def _has_workers():
    status = subprocess.check_output([sys.executable, "-m", "potluck", "status", "--json"])
    workers = [worker for feed in json.loads(status)["feeds"] for worker in feed["workers"]]
    return workers and all(worker["state"] != "starting" for worker in workers)
