"""The demo's two comparisons. Both run `train.py`, and differ only in the command before it."""

import math
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

from potluck import _native
from potluck._commands.demo.display import Progress, table
from potluck._commands.demo.images import FEWEST_IMAGES, split_images
from potluck._commands.demo.jobs import run_jobs
from potluck._commands.demo.photos import cut_jpegs
from potluck.errors import Internal, InvalidArgument

_RUN = ["-m", "potluck", "run"]
_WAYS = {"python": [], "potluck run": _RUN, "with --cache": [*_RUN, "--cache", "2GB"]}
_MOST_WORKERS = 4


def compare(data: Path | None, images: int, trainers: int, epochs: int) -> None:
    if images < FEWEST_IMAGES:
        raise InvalidArgument(f"--images must be at least {FEWEST_IMAGES}")
    with tempfile.TemporaryDirectory(prefix="potluck-demo-") as name:
        scratch = Path(name)
        if data is None:
            data = scratch / "images"
            with Progress("cutting JPEGs", images) as progress:
                for _ in cut_jpegs(data, images):
                    progress.advance()
        classes, train, test = split_images(data, images, scratch)
        print(
            f"\nEpochs: {epochs}. Classes: {classes}. "
            f"Images: {train:,} to train on, {test:,} to test."
        )
        shutil.copy(Path(__file__).with_name("train.py"), scratch)
        _compare_one_job(epochs, scratch)
        _compare_sweeps(trainers, epochs, classes, scratch)


def _compare_one_job(epochs: int, scratch: Path) -> None:
    print("\nOne job: train.py is an ordinary torch script, with ImageNet's augmentations.")
    runs = [
        run_jobs(title, [[*way, "train.py"]], epochs, scratch).epochs[0]
        for title, way in _WAYS.items()
    ]
    rows = [["train.py", *_WAYS]]
    for epoch in sorted({0, epochs - 1}):
        rows.append([f"loss, epoch {epoch + 1}", *(f"{run[epoch].loss:.9f}" for run in runs)])
        rows.append([f"time, epoch {epoch + 1}", *(f"{run[epoch].seconds:.2f} s" for run in runs)])
    print(f"\n{table(rows)}\n")
    if len({tuple(epoch.loss for epoch in run) for run in runs}) > 1:
        raise Internal("the losses differ, which is a fault in Potluck")
    plain, native, cached = (run[-1].seconds for run in runs)
    print(
        f"`potluck run train.py` gave the same losses. Its last epoch ran {plain / native:.1f} "
        f"times as fast,\nand {plain / cached:.1f} times with `--cache`."
    )


def _compare_sweeps(trainers: int, epochs: int, classes: int, scratch: Path) -> None:
    print(f"\nA sweep: {trainers} jobs of `potluck run train.py`, each with its own learning rate.")
    rates = np.geomspace(0.03, 0.001, trainers).tolist()
    workers = min(_MOST_WORKERS, math.ceil(_native.cpus() / trainers))
    script = ["train.py", "--count", f"--workers={workers}"]
    sharing = ["--share", f"demo-{os.getpid()}", "--order", "any"]
    both, decoded = [], []
    for title, options in {"separate loaders": [], "shared loader": sharing}.items():
        (tally := scratch / "decoded").write_bytes(b"")
        commands = [[*_RUN, *options, *script, f"--lr={rate}"] for rate in rates]
        both.append(run_jobs(title, commands, epochs, scratch))
        decoded.append(tally.stat().st_size)
    rows = [
        ["", "separate", "shared"],
        ["seconds", *(f"{each.seconds:.1f}" for each in both)],
        ["CPU seconds", *(f"{each.cpu_seconds:.1f}" for each in both)],
        ["images decoded", *(f"{count:,}" for count in decoded)],
    ]
    for job, rate in enumerate(rates):
        accuracies = (f"{each.epochs[job][-1].accuracy:.1%}" for each in both)
        rows.append([f"accuracy, lr {rate:.2g}", *accuracies])
    print(f"\n{table(rows)}\n")
    separate, shared = both
    print(
        f"Shared, the sweep ran {separate.seconds / shared.seconds:.1f} times as fast, on "
        f"{shared.cpu_seconds / separate.cpu_seconds:.0%} of the CPU time. "
        f"Chance is {1 / classes:.1%}.\nThe only difference is `--share NAME --order any`."
    )
