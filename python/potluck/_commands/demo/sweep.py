"""Prepares the demo's data, runs the one job, and compares a sweep with and without sharing."""

import math
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from potluck import _native
from potluck._commands.demo.display import Progress, table
from potluck._commands.demo.errors import DemoError
from potluck._commands.demo.images import Example, list_examples, load
from potluck._commands.demo.one_job import compare_alone
from potluck._commands.demo.photos import cut_jpegs
from potluck._commands.demo.processes import Trainers, finished_cpu_seconds

_FEWEST_IMAGES = 5
_MOST_WORKERS = 4
# The loader imports torch where it is installed, which would take more CPU time than the training.
_TRAINER = (
    "import sys; sys.modules['torch'] = None; "
    "import potluck._commands.demo.trainer as it; it.main()"
)


@dataclass(frozen=True)
class _Split:
    file: Path
    examples: list[Example]
    test: int
    classes: int


@dataclass(frozen=True)
class _Outcome:
    seconds: float
    cpu_seconds: float
    decoded: int
    accuracies: list[float]


def compare(data: Path | None, images: int, trainers: int, epochs: int) -> None:
    if images < _FEWEST_IMAGES:
        raise DemoError(f"--images must be at least {_FEWEST_IMAGES}")
    rates = np.geomspace(0.03, 0.001, trainers).tolist()
    with tempfile.TemporaryDirectory(prefix="potluck-demo-") as scratch:
        if data is None:
            data = Path(scratch, "images")
            with Progress("cutting JPEGs", images) as progress:
                for _ in cut_jpegs(data, images):
                    progress.advance()
        split = _split(list_examples(data, images), Path(scratch, "split.npz"))
        print(
            f"\nEpochs: {epochs}. Classes: {split.classes}. "
            f"Images: {len(split.examples):,} to train on, {split.test:,} to test."
        )
        compare_alone(split.examples, epochs, Path(scratch))
        print(f"\nA sweep: {trainers} trainers, each with its own learning rate.")
        separate = _sweep(split, rates, epochs, share=None)
        shared = _sweep(split, rates, epochs, share=f"demo-{os.getpid()}")
        _report(rates, separate, shared, split.classes)


def _split(examples: list[Example], file: Path) -> _Split:
    """Leave out what cannot be decoded, hold out a fifth, and save both parts for the trainers."""
    readable = []
    pool = ThreadPoolExecutor(_native.cpus())
    with Progress("checking images", len(examples)) as progress, pool:
        for example, pixels in zip(examples, pool.map(_try_load, examples), strict=True):
            if pixels is not None:
                readable.append((*example, pixels))
            progress.advance()
    if unreadable := sorted({path for path, _ in examples} - {path for path, *_ in readable}):
        print(f"Skipping {len(unreadable)} that cannot be decoded, such as {unreadable[0]!r}.")
    if len(readable) < _FEWEST_IMAGES:
        raise DemoError(
            f"needs {_FEWEST_IMAGES} readable images or more, and found {len(readable)}"
        )
    random.Random(0).shuffle(readable)
    paths, names, pixels = zip(*readable, strict=True)
    classes, labels = np.unique(names, return_inverse=True)
    if len(classes) < 2:
        raise DemoError("needs readable images of at least two classes")
    test = len(readable) // 5
    np.savez(
        file,
        paths=paths[test:],
        labels=labels[test:],
        classes=len(classes),
        test_images=pixels[:test],
        test_labels=labels[:test],
    )
    return _Split(file, list(zip(paths, names, strict=True))[test:], test, len(classes))


def _try_load(example: Example) -> Any:
    try:
        return load(example[0])
    except Exception:  # Pillow's decoders raise many kinds.
        return None


def _sweep(split: _Split, rates: list[float], epochs: int, share: str | None) -> _Outcome:
    workers = min(_MOST_WORKERS, math.ceil(_native.cpus() / len(rates)))
    common = {"data": str(split.file), "epochs": epochs, "workers": workers, "share": share}
    title = "shared loader" if share else "separate loaders"
    tally = split.file.with_name(title)
    common["tally"] = str(tally)
    accuracies = [0.0] * len(rates)
    cpu_before = finished_cpu_seconds()
    with (
        Trainers(["-c", _TRAINER], len(rates)) as trainers,
        Progress(title, len(rates) * epochs * len(split.examples)) as progress,
    ):
        start = time.monotonic()
        for number, report in trainers.run([common | {"learning_rate": rate} for rate in rates]):
            if "samples" in report:
                progress.advance(report["samples"])
            else:
                accuracies[number] = report["accuracy"]
        seconds = time.monotonic() - start
    return _Outcome(seconds, finished_cpu_seconds() - cpu_before, tally.stat().st_size, accuracies)


def _report(rates: list[float], separate: _Outcome, shared: _Outcome, classes: int) -> None:
    both = (separate, shared)
    rows = [
        ["", "separate", "shared"],
        ["seconds", *(f"{each.seconds:.1f}" for each in both)],
        ["CPU seconds", *(f"{each.cpu_seconds:.1f}" for each in both)],
        ["images decoded", *(f"{each.decoded:,}" for each in both)],
        *(
            [f"accuracy, lr {rate:.2g}", *(f"{each.accuracies[number]:.1%}" for each in both)]
            for number, rate in enumerate(rates)
        ),
    ]
    print(f"\n{table(rows)}\n")
    print(
        f"Shared, the sweep ran {separate.seconds / shared.seconds:.1f} times as fast, on "
        f"{shared.cpu_seconds / separate.cpu_seconds:.0%} of the CPU time. "
        f"Chance is {1 / classes:.1%}.\nThe only difference in the code is `share=`."
    )
