"""Samples per second on a JPEG pipeline: Potluck beside torch's DataLoader, for 1 and 8 trainers.

Each sample is decoded by OpenCV, cropped at random to 224 x 224 and flipped. Trainers are separate
processes. The clock runs from a common signal, after their imports, until the last has finished its
epochs and closed its loader, so it includes starting the workers and the hub.

Needs torch, opencv-python-headless and the `demo` extra.
"""

import argparse
import math
import os
import random
import statistics
import sys
import tempfile
import time
import uuid
from pathlib import Path

import cv2
import torch

import potluck
from potluck._demo.display import table
from potluck._demo.images import list_examples
from potluck._demo.photos import cut_jpegs
from potluck._demo.processes import Trainers, serve

CORES = len(os.sched_getaffinity(0))
SIDE = 224
PAGE = 4096


class Jpegs(torch.utils.data.Dataset):
    def __init__(self, examples):
        self.examples = examples

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        path, label = self.examples[index]
        image = cv2.imread(path)
        height, width, _ = image.shape
        area, aspect = height * width * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        rows = min(height, round(math.sqrt(area / aspect)))
        columns = min(width, round(math.sqrt(area * aspect)))
        top, left = random.randint(0, height - rows), random.randint(0, width - columns)
        image = cv2.resize(image[top : top + rows, left : left + columns], (SIDE, SIDE))
        return torch.from_numpy(cv2.flip(image, 1) if random.random() < 0.5 else image), label


def train(folder, images, epochs, workers, share):
    dataset = Jpegs(list_examples(Path(folder), images))
    options = {"batch_size": 64, "shuffle": True, "num_workers": workers}
    options["persistent_workers"] = workers > 0
    if share:
        loader = potluck.DataLoader(dataset, share=share, **options)
    else:
        loader = torch.utils.data.DataLoader(dataset, **options)
    samples = 0
    for _ in range(epochs):
        for batch, labels in loader:
            batch.view(-1)[::PAGE].sum()  # Touch every page, as a copy to a GPU would.
            samples += len(labels)
    if share:
        loader.close()
    yield {"samples": samples}


def rate(trainers, count, shared, **order):
    """Samples per second of `count` trainers together."""
    order["share"] = f"sweep-{uuid.uuid4().hex[:8]}" if shared else None
    start = time.monotonic()
    samples = sum(report["samples"] for _, report in trainers.run([order] * count))
    seconds = time.monotonic() - start
    assert samples == count * order["images"] * order["epochs"]
    name = "Potluck" if shared else "torch"
    print(
        f"{count} x {name}, {order['workers']} workers: {samples / seconds:,.0f}/s", file=sys.stderr
    )
    return samples / seconds


def best_worker_count(trainers, count, folder, images):
    """Try the plausible counts for torch. Many trainers read less data, to save time."""
    even = math.ceil(CORES / count)
    trial = {"folder": folder, "images": min(images, math.ceil(2 * images / count)), "epochs": 1}
    return max(
        sorted({even - 1, even, even + 1, 2 * even}),
        key=lambda workers: rate(trainers, count, False, workers=workers, **trial),
    )


def compare(trainers, count, folder, options):
    best = best_worker_count(trainers, count, folder, options.images)
    workers = {False: best, True: max(1, best)}
    rates = {False: [], True: []}
    work = {"folder": folder, "images": options.images, "epochs": options.epochs}
    for repeat in range(options.repeats):
        for shared in (False, True) if repeat % 2 else (True, False):
            rates[shared].append(rate(trainers, count, shared, workers=workers[shared], **work))
    ratios = [ours / theirs for ours, theirs in zip(rates[True], rates[False], strict=True)]
    return [
        str(count),
        f"{workers[False]} / {workers[True]}",
        spread(rates[False], ",.0f"),
        spread(rates[True], ",.0f"),
        spread(ratios, ".2f"),
    ]


def spread(values, style):
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=4000)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--trainers", type=int, nargs="+", default=[1, 8])
    options = parser.parse_args()
    rows = [["trainers", "workers each, torch / Potluck", "torch", "Potluck", "ratio"]]
    with tempfile.TemporaryDirectory(prefix="potluck-sweep-") as folder:
        sizes = [path.stat().st_size for path in cut_jpegs(Path(folder), options.images)]
        with Trainers([__file__, "serve"], max(options.trainers)) as trainers:
            rows += [compare(trainers, count, folder, options) for count in options.trainers]
    print(
        f"Samples per second, all trainers together: median (range) of {options.repeats} runs. "
        f"{len(sizes):,} JPEGs of {statistics.mean(sizes) / 1000:.0f} KB, {CORES} cores, "
        f"torch {torch.__version__}.\n\n{table(rows)}"
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        cv2.setNumThreads(0)
        serve(train)
    else:
        main()
