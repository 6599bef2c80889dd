"""Unedited image code under Potluck, beside DataLoader, DALI, TurboLoader and SPDL on the CPU.

    python benchmarks/images.py [classic] [rand_augment] [two_views] [sharing]

The contenders take turns, and a ratio is the median of the turns' own ratios. The rates are saved
for the README's chart.
"""

import json
import logging
import os
import random
import statistics
import tempfile
from pathlib import Path

import image_peers
import numpy as np
import timm.data
import torch
from image_peers import BATCH, CORES, MEAN, SIDE, STD, for_ever
from PIL import Image, ImageFilter
from sweeps import rate
from torchvision import datasets, transforms

import potluck
from parts import chosen
from potluck import vision
from potluck._commands.demo.display import table
from potluck._commands.demo.photos import cut_jpegs

TURNS, IMAGES, JOBS = 3, 4000, 8
RESULTS = Path("target/bench/images.json")
CROP = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
TENSOR = [transforms.ToTensor(), transforms.Normalize(MEAN.tolist(), STD.tolist())]
CLASSIC = transforms.Compose(CROP + TENSOR)


class Views:
    """A dataset as users write it."""

    def __init__(self, folder, transform, count):
        self.samples = datasets.ImageFolder(folder).samples
        self.transform, self.count = transform, count

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        image = Image.open(path).convert("RGB")
        return *(self.transform(image) for _ in range(self.count)), label


def blur(image):
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def loading(make_loader, dataset, workers=CORES, batch=BATCH, **options):
    def read():
        for images, *_ in for_ever(make_loader(dataset, batch, num_workers=workers, **options)):
            # A batch in shared memory is not mapped until it is read.
            yield images.view(-1)[::1024].sum()

    options |= {"shuffle": True, "drop_last": True, "persistent_workers": workers > 0}
    return read


def both(dataset, **options):
    return {
        "Potluck": loading(potluck.DataLoader, dataset, **options),
        "DataLoader": loading(torch.utils.data.DataLoader, dataset, **options),
    }


def cached(folder, **options):
    dataset = vision.ImageFolder(folder, CLASSIC, cache=True)
    for index in range(len(dataset)):
        dataset[index]
    return {"Potluck, cached": loading(potluck.DataLoader, dataset, **options)}


def classic(folder):
    stock = datasets.ImageFolder(folder, CLASSIC)
    return measure(cached(folder) | both(stock) | image_peers.available(folder))


def rand_augment(folder):
    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    recipe = timm.data.create_transform(SIDE, True, interpolation="bicubic", **options)
    return measure(both(Views(folder, recipe, 1)))


def two_views(folder):
    jitter = transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)
    colours = [jitter, transforms.RandomGrayscale(0.2), transforms.RandomApply([blur])]
    recipe = transforms.Compose(CROP + colours + TENSOR)
    return measure(both(Views(folder, recipe, 2), batch=BATCH // 2), batch=BATCH // 2)


def sharing(folder):
    stock = datasets.ImageFolder(folder, CLASSIC)
    contenders = cached(folder, share="images") | {
        "Potluck": loading(potluck.DataLoader, stock, share="images"),
        # With more jobs than cores, torch is fastest without workers.
        "DataLoader": loading(torch.utils.data.DataLoader, stock, CORES // JOBS),
        "DALI": image_peers.dali(folder),
    }
    return measure(contenders, JOBS)


def measure(contenders, jobs=1, batch=BATCH):
    rates = {name: [] for name in contenders}
    for _ in range(TURNS):
        for name, make_loader in contenders.items():
            rates[name].append(batch * rate(make_loader, jobs, seconds=3 if jobs == 1 else 5))
    return rates


def comparison(title, rates):
    peers = [name for name in rates if not name.startswith("Potluck")]
    rows = [(title, "images/s", *(f"over {name}" for name in peers))]
    for name, own in rates.items():
        ratios = (statistics.median(np.divide(own, rates[peer])) for peer in peers)
        spread = f"{statistics.median(own):,.0f} ({min(own):,.0f} to {max(own):,.0f})"
        rows.append((name, spread, *(f"{ratio:.2f}" for ratio in ratios)))
    return table(rows)


def main():
    parts, results = chosen(__doc__, classic, rand_augment, two_views, sharing), {}
    torch.set_num_threads(1)
    logging.getLogger("potluck").setLevel("ERROR")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"POTLUCK_CACHE_DIR": f"{scratch}/cache", "POTLUCK_CACHE_LIMIT": "10GB"}
        list(cut_jpegs(Path(scratch, "images"), IMAGES))
        for part in parts:
            results[part.__name__] = part(Path(scratch, "images"))
            print(comparison(part.__name__, results[part.__name__]), flush=True)
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
