import sys
import time

import torch
from torch.utils.data import DistributedSampler

from jobs.common import BATCH, BROKEN, Numbers, job, loss_of, noting_warnings, pairs
from potluck import DataLoader


def sharded(dataset, **options):
    sampler = DistributedSampler(dataset)
    return DataLoader(dataset, BATCH, sampler=sampler, num_workers=1, **options)


def train(model, loader):
    """Ranks of unequal length would hang in the backward pass."""
    seen = []
    for batch in loader:
        loss_of(model, batch).backward()
        seen += pairs(batch)
    return seen


def wait_for(path):
    deadline = time.monotonic() + 150
    while not path.exists():
        assert time.monotonic() < deadline, path
        time.sleep(0.02)


with job() as (folder, report):
    epoch, model = (
        int(sys.argv[2]),
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)),
    )
    with sharded(Numbers(), share="ddp", order="any", persistent_workers=True) as loader:
        loader.set_epoch(epoch)
        # The job at epoch 0 reads first, and stays until the other has read.
        if epoch:
            wait_for(folder.parent / "read-0")
        report["shared"], report["hits"] = train(model, loader), loader.stats().hits
        (folder.parent / f"read-{min(epoch, 1)}").touch()
        wait_for(folder.parent / "read-1")

    # From here on the two jobs run at once.
    for order in ("any", "fixed"):
        options = {"share": "ddp", "order": order}
        with sharded(Numbers(45), **options) as loader, noting_warnings(report, f"{order} set"):
            report[f"{order} padded"] = []
            for number in range(epoch, epoch + 3):
                loader.sampler.set_epoch(number)
                report[f"{order} padded"].append(train(model, loader))
        with sharded(Numbers(), **options) as loader, noting_warnings(report, f"{order} forgotten"):
            for _ in range(3):
                train(model, loader)
        with sharded(Numbers(broken=BROKEN), on_error="skip", **options) as loader:
            loader.set_epoch(epoch)
            seen = train(model, loader)
            report[f"{order} skipping"] = seen, list(loader.sampler), loader.stats().skipped
