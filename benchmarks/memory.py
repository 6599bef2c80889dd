"""Memory over many epochs, and the cost of many indices: Potluck beside torch's DataLoader.

Memory is the proportional set size (PSS) of every process involved, which counts a shared page
once, less what the idle trainers took. Needs torch.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
import uuid
from pathlib import Path

import torch
from processes import Trainers, serve

import potluck
from potluck._commands.demo.display import table
from potluck._commands.demo.jobs import children

MIB = 1 << 20
TRAINERS = 4
WINDOW = 128 * MIB
PREFETCH = 2
BATCH = 64
IMAGE = (224, 224, 3)
BATCH_BYTES = BATCH * torch.Size(IMAGE).numel()
LOADERS = {"torch": False, "Potluck": True}


class Filled(torch.utils.data.Dataset):
    def __init__(self, length, shape):
        self.length, self.shape = length, shape

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full(self.shape, index % 256, dtype=torch.uint8)


def train(length, shape, share, epochs=1, batches=None, pause=0):
    """Report halfway through each epoch, or after `batches`, while the loader is still open."""
    options = {"batch_size": BATCH, "shuffle": True, "num_workers": 1}
    options |= {"persistent_workers": True, "prefetch_factor": PREFETCH}
    dataset = Filled(length, shape)
    if share:
        loader = potluck.DataLoader(dataset, share=share, window=WINDOW, **options)
    else:
        loader = torch.utils.data.DataLoader(dataset, **options)
    for epoch in range(1, epochs + 1):
        start = time.monotonic()
        for number, batch in enumerate(itertools.islice(loader, batches), 1):
            if number == 1:
                first = time.monotonic()
            batch.view(-1)[::4096].sum()
            if pause:
                time.sleep(pause)
            if batches is None and number == len(loader) // 2:
                yield {"epoch": epoch}
    if batches:
        each = (time.monotonic() - first) / (batches - 1)
        yield {"first": first - start, "each": each, "hub": share and hub_bytes(share)}
    if share:
        loader.close()


def sizes(file):
    """The sizes in a file of /proc, in bytes."""
    fields = (line.split() for line in Path(file).read_text().splitlines())
    return {each[0].rstrip(":"): int(each[1]) * 1024 for each in fields if each[-1] == "kB"}


def descendants_bytes(parent):
    total = 0
    for child in children(parent):
        with contextlib.suppress(OSError):  # It has just ended.
            total += sizes(f"/proc/{child}/smaps_rollup").get("Pss", 0) + descendants_bytes(child)
    return total


def feed_status(share):
    status = subprocess.check_output([sys.executable, "-m", "potluck", "status", "--json"])
    return next((feed for feed in json.loads(status)["feeds"] if feed["name"] == share), None)


def hub_bytes(share):
    """The hub's peak resident memory, apart from the window."""
    status = sizes(f"/proc/{feed_status(share)['hub_pid']}/status")
    return status["VmHWM"] - status["RssShmem"]


def new_share(shared):
    return f"memory-{uuid.uuid4().hex[:8]}" if shared else None


def over_epochs(name, epochs, marks):
    share = new_share(LOADERS[name])
    order = {"length": 4096, "shape": IMAGE, "share": share, "epochs": epochs}
    # Unequal speeds keep the window full. The fastest is watched, so all four are still running.
    orders = [order | {"pause": 0.004 * number} for number in range(TRAINERS)]
    used, windows = {}, []
    with Trainers([__file__, "serve"], TRAINERS) as trainers:
        idle = descendants_bytes(os.getpid())
        for number, report in trainers.run(orders):
            if number == 0:
                used[report["epoch"]] = descendants_bytes(os.getpid()) - idle
            elif (
                number == 1 and share and report["epoch"] in marks and (feed := feed_status(share))
            ):
                windows.append((feed["window_bytes"], feed["shared_bytes"]))
    figures = [*(used[mark] for mark in marks), max(used.values())]
    window = " / ".join(f"{max(column) / MIB:.0f}" for column in zip(*windows, strict=True))
    return [name, *(f"{figure / MIB:.0f}" for figure in figures), window]


def over_lengths(lengths, batches, repeats):
    runs = {(name, length): [] for name in LOADERS for length in lengths}
    with Trainers([__file__, "serve"], 2) as trainers:
        for _, (name, length) in itertools.product(range(repeats), runs):
            order = {"length": length, "shape": [16], "batches": batches}
            order["share"] = new_share(LOADERS[name])
            runs[name, length] += [report for _, report in trainers.run([order] * 2)]
    for (name, length), reports in runs.items():
        each = [report["each"] * 1e6 for report in reports]
        yield [
            name,
            f"{length:,}",
            f"{statistics.median(report['first'] for report in reports):.2f}",
            f"{statistics.median(each):,.0f} ({min(each):,.0f} to {max(each):,.0f})",
            f"{max(report['hub'] for report in reports) / 1e6:.0f}" if LOADERS[name] else "",
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--batches", type=int, default=1500)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    marks = sorted({max(1, options.epochs * tenths // 10) for tenths in (1, 5, 10)})
    rows = [["MiB", *(f"epoch {mark}" for mark in marks), "peak", "window / with blocks in use"]]
    rows += [over_epochs(name, options.epochs, marks) for name in LOADERS]
    print(
        f"{TRAINERS} trainers of unequal speed, with one worker each. The window is "
        f"{WINDOW // MIB} MiB, and prefetched and current batches come to "
        f"{TRAINERS * (PREFETCH + 1) * BATCH_BYTES / MIB:.0f} MiB.\n\n{table(rows)}\n",
        flush=True,
    )

    rows = [["", "indices", "first batch, s", "µs per later batch", "hub beyond the window, MB"]]
    rows += over_lengths(options.lengths, options.batches, options.repeats)
    print(
        f"Two trainers read {options.batches:,} batches of {BATCH} tiny samples: "
        f"median (range) of {options.repeats} runs.\n\n{table(rows)}"
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve(train)
    else:
        main()
