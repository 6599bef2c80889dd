"""`potluck.vision` beside torchvision under DataLoader, DALI on the CPU and FFCV.

    python benchmarks/images.py [alone] [sharing]

The recipe is ImageNet's: a random resized crop of 224, a flip and normalisation, as float32 in
batches of 64. The contenders take turns, and a ratio is the median of the turns' own ratios.
DALI and FFCV take part if they are installed.
"""

import importlib.util
import itertools
import logging
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from parts import chosen
from sweeps import rate
from torchvision import datasets, transforms

import potluck
from potluck import _limits, vision
from potluck._demo.display import table
from potluck._demo.photos import cut_jpegs

TURNS, IMAGES, BATCH, SIDE, JOBS = 3, 4000, 64, 224, 8
CORES = _limits.cpus()
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
RECIPE = transforms.Compose(
    [
        transforms.RandomResizedCrop(SIDE),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(MEAN.tolist(), STD.tolist()),
    ]
)


def for_ever(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def loading(make_loader, dataset, workers, **options):
    options |= {"shuffle": True, "drop_last": True, "persistent_workers": workers > 0}
    return lambda: for_ever(make_loader(dataset, BATCH, num_workers=workers, **options))


def dali(folder):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None)
    def recipe():
        files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True)
        images = fn.decoders.image_random_crop(files, device="cpu", random_area=[0.08, 1])
        images = fn.resize(images, size=[SIDE, SIDE], interp_type=types.INTERP_LINEAR)
        options = {"mean": list(255 * MEAN), "std": list(255 * STD), "dtype": types.FLOAT}
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **options), labels

    pipeline = recipe()
    pipeline.build()
    return (pipeline.run() for _ in itertools.count())


def pack_for_ffcv(folder, file):
    from ffcv import fields, writer

    columns = {"image": fields.RGBImageField(write_mode="raw"), "label": fields.IntField()}
    packer = writer.DatasetWriter(str(file), columns, num_workers=CORES)
    packer.from_indexed_dataset(datasets.ImageFolder(folder))


def ffcv(file):
    from ffcv import loader
    from ffcv import transforms as steps
    from ffcv.fields import decoders

    image = [decoders.RandomResizedCropRGBImageDecoder((SIDE, SIDE)), steps.RandomHorizontalFlip()]
    image += [steps.NormalizeImage(255 * MEAN, 255 * STD, np.float32), steps.ToTensor()]
    pipelines = {"image": [*image, steps.ToTorchImage()], "label": [decoders.IntDecoder()]}
    options = {"order": loader.OrderOption.RANDOM, "pipelines": pipelines}
    return for_ever(loader.Loader(str(file), BATCH, CORES, **options))


def ours(folder, workers, **options):
    cached = vision.ImageFolder(folder, RECIPE, cache=True)
    for index in range(len(cached)):
        cached[index]
    return {
        "Potluck, cold": loading(
            potluck.DataLoader, vision.ImageFolder(folder, RECIPE), workers, **options
        ),
        "Potluck, cached": loading(potluck.DataLoader, cached, workers, **options),
    }


def alone(folder):
    stock = datasets.ImageFolder(folder, RECIPE)
    peers = {"DataLoader": loading(torch.utils.data.DataLoader, stock, CORES)}
    if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
        peers["DALI"] = partial(dali, folder)
    if importlib.util.find_spec("ffcv"):
        pack_for_ffcv(folder, folder.with_name("raw.beton"))
        peers["FFCV raw"] = partial(ffcv, folder.with_name("raw.beton"))
    return compare("one job", ours(folder, CORES), peers, 1)


def sharing(folder):
    stock = datasets.ImageFolder(folder, RECIPE)
    peers = {
        "DataLoader": loading(torch.utils.data.DataLoader, stock, 1),
        "DataLoader, no workers": loading(torch.utils.data.DataLoader, stock, 0),
    }
    return compare(f"{JOBS} jobs", ours(folder, 1, share="images"), peers, JOBS)


def compare(title, contenders, peers, jobs):
    rates = {name: [] for name in contenders | peers}
    for _ in range(TURNS):
        for name, make_loader in (contenders | peers).items():
            rates[name].append(BATCH * rate(make_loader, jobs, seconds=3 if jobs == 1 else 5))
    rows = [(title, "images/s", *(f"over {name}" for name in peers))]
    for name, own in rates.items():
        ratios = (statistics.median(np.divide(own, rates[peer])) for peer in peers)
        spread = f"{statistics.median(own):,.0f} ({min(own):,.0f} to {max(own):,.0f})"
        rows.append((name, spread, *(f"{ratio:.2f}" for ratio in ratios)))
    return table(rows)


def main():
    parts = chosen(__doc__, alone, sharing)
    torch.set_num_threads(1)
    logging.getLogger("potluck").setLevel("ERROR")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"POTLUCK_CACHE_DIR": f"{scratch}/cache", "POTLUCK_CACHE_LIMIT": "10GB"}
        list(cut_jpegs(Path(scratch, "images"), IMAGES))
        for part in parts:
            print(part(Path(scratch, "images")), flush=True)


if __name__ == "__main__":
    main()
