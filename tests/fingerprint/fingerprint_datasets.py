"""Datasets built from real libraries. As a script, prints the fingerprint of each."""

import argparse
import json
import os
import sys
from pathlib import Path

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Stay off the network.

import albumentations
import datasets
import gymnasium
import h5py
import lmdb
import numpy as np
import pandas as pd
import tokenizers
import torch
import transformers
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from potluck._fingerprint import fingerprint

VARIANTS = (8, 9)
PIXELS = np.arange(16 * 16 * 3).reshape(16, 16, 3).astype(np.uint8)


class Reader(Dataset):
    def __init__(self, source, read):
        self.source, self.read = source, read

    def __getitem__(self, index):
        return self.read(self.source, index)


def write_files(root):
    for size in VARIANTS:
        (root / f"images{size}" / "cat").mkdir(parents=True)
        for index in range(2):
            Image.fromarray(PIXELS).save(root / f"images{size}" / "cat" / f"{index}.jpg")
        datasets.Dataset.from_dict({"x": [size, 2]}).save_to_disk(root / f"arrow{size}")
        with h5py.File(root / f"{size}.h5", "w") as file:
            file["x"] = [1, 2]
        with lmdb.open(str(root / f"lmdb{size}")) as store, store.begin(write=True) as writing:
            writing.put(b"0", b"sample")


def read_lmdb(store, index):
    with store.begin() as reading:
        return reading.get(b"%d" % index)


def roll_out(env, _):
    env.reset()
    return env.step(env.action_space.sample())


def tokenizer(size):
    model = tokenizers.models.WordLevel({"?": 0, "a": 1, f"w{size}": 2}, unk_token="?")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), pad_token="?"
    )


def network(size):
    torch.manual_seed(size)
    layers = torch.nn.Conv2d(3, 2, 1), torch.nn.BatchNorm2d(2), torch.nn.ReLU()
    return torch.nn.Sequential(*layers).eval()


def build(root, size, lr):
    """Each dataset depends on `size` in one way, and not on `lr`."""
    args = argparse.Namespace(size=size, lr=lr)
    images = root / "images8"
    rows = datasets.Dataset.from_dict({"x": [1, 2], "text": ["a", "b"]})
    tensors = TensorDataset(torch.arange(20), torch.ones(20, 2, dtype=torch.bfloat16))
    tokenize = tokenizer(size)
    frame = pd.DataFrame({"path": ["a", "b"], "x": [size, 1], "kind": pd.Categorical(["p", "q"])})
    augment = albumentations.Compose(
        [
            albumentations.RandomCrop(size, size),
            albumentations.OneOf([albumentations.HorizontalFlip(), albumentations.Blur()], p=1),
            albumentations.Normalize(),
        ],
        bbox_params=albumentations.BboxParams("pascal_voc", label_fields=["names"]),
    )
    return {
        "file list": ImageFolder(root / f"images{size}"),
        "v1 crop": ImageFolder(
            images, transforms.Compose([transforms.RandomResizedCrop(size), transforms.ToTensor()])
        ),
        "v1 probability": ImageFolder(images, transforms.RandomHorizontalFlip(1 / size)),
        "v2 constant": ImageFolder(
            images,
            v2.Compose(
                [
                    v2.ToImage(),
                    v2.RandAugment(),
                    v2.ToDtype(torch.float32, scale=True),
                    v2.Normalize([0.5] * 3, [size] * 3),
                ]
            ),
        ),
        "lambda": ImageFolder(images, transforms.Lambda(lambda image: image.rotate(args.size))),
        "module": Reader(
            network(size), torch.no_grad()(lambda net, _: net(torch.ones(1, 3, 2, 2)))
        ),
        "tensors": TensorDataset(torch.arange(2.0) * size),
        "subset": Subset(tensors, [0, size]),
        "concat": ConcatDataset([tensors] * size),
        "frame": Reader(frame, lambda frame, index: (frame.iloc[index], frame.loc[index, "path"])),
        "series": frame["x"],
        "set": Reader(
            {"a", "b", "c", str(size)}, lambda names, _: "a" in names or "q" in {"q", "r"}
        ),
        "namespace": Reader(argparse.Namespace(root=root, size=size), lambda a, _: a.root.exists()),
        "from_dict": datasets.Dataset.from_dict({"x": [size, 2]}),
        "load_from_disk": datasets.load_from_disk(root / f"arrow{size}"),
        "select": datasets.load_from_disk(root / "arrow8").select([size % 2]),
        "with_transform": rows.with_transform(lambda batch: {"x": batch["x"] * args.size}),
        "with_format": rows.with_format("torch" if size == 8 else "numpy"),
        "map": rows.map(lambda row: {"y": row["x"] * args.size}),
        "tokenizer": rows.with_transform(
            lambda batch: tokenize(batch["text"], truncation=True, padding=True, max_length=4)
        ),
        "albumentations": Reader(
            augment,
            lambda augment, _: augment(image=PIXELS, bboxes=[[1, 1, 15, 15]], names=["cat"]),
        ),
        "h5py": Reader(h5py.File(root / f"{size}.h5")["x"], lambda rows, index: rows[index]),
        "lmdb": Reader(lmdb.open(str(root / f"lmdb{size}"), readonly=True, lock=False), read_lmdb),
        "gymnasium": Reader(size, lambda n, _: roll_out(gymnasium.make("CartPole-v1", n), 0)),
    }


def describe(named):
    prints = {name: fingerprint(dataset) for name, dataset in named.items()}
    return {name: [each.digest.hex(), each.opaque] for name, each in prints.items()}


if __name__ == "__main__":
    print(json.dumps(describe(build(Path(sys.argv[1]), VARIANTS[0], lr=float(sys.argv[2])))))
