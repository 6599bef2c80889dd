import contextlib
import json
import multiprocessing
import os
import random
import sys
import warnings
from pathlib import Path

import torch

# The jobs run as they are imported, so a worker must not import them anew.
multiprocessing.set_start_method("fork", force=True)

SAMPLES, BATCH = 48, 4
BROKEN = (3, 4, 17, 30)


class Numbers(torch.utils.data.Dataset):
    """`copy` is random, so it tells one preparation of a sample from another."""

    def __init__(self, length=SAMPLES, broken=()):
        self.length, self.broken = length, broken

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError(f"sample {index} is unreadable")
        return {"index": index, "copy": random.getrandbits(62)}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"index": index, "copy": 0} for index in range(SAMPLES))


def pairs(batch):
    return list(zip(batch["index"].tolist(), batch["copy"].tolist(), strict=True))


def loss_of(model, batch):
    return model(batch["index"].float()[:, None]).mean()


def refusal(action):
    try:
        action()
    except ValueError as error:
        return str(error)
    return ""


@contextlib.contextmanager
def noting_warnings(report, name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    report[name] = [str(warning.message) for warning in caught]


@contextlib.contextmanager
def job():
    """Joins the ranks, and gives the job's folder and this rank's report."""
    folder, report = Path(sys.argv[1]), {}
    rank, world_size = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
    if world_size > 1:
        meeting = None if "TORCHELASTIC_RUN_ID" in os.environ else (folder / "store").as_uri()
        torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=world_size)
    yield folder, report
    (folder / f"report-{rank}.json").write_text(json.dumps(report))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
