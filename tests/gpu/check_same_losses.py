"""Checks that training on a CUDA GPU gives the same losses with and without `potluck run`.

    python tests/gpu/check_same_losses.py

It needs torchvision and Pillow, and no network.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, models, transforms


def write_photos(folder):
    random = np.random.default_rng(0)
    for index in range(256):
        path = folder / f"class{index % 4}" / f"{index}.jpg"
        path.parent.mkdir(exist_ok=True)
        coarse = random.integers(256, size=(12, 16, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((500, 375), Image.BICUBIC).save(path)


def train(folder):
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.25] * 3),
    ]
    photos = datasets.ImageFolder(folder, transforms.Compose(steps))
    network = models.resnet18(num_classes=4).cuda()
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(photos, 32, shuffle=True, num_workers=4, pin_memory=True)
    for _ in range(3):
        for images, labels in loader:
            assert images.is_pinned()
            scores = network(images.cuda(non_blocking=True))
            loss = torch.nn.functional.cross_entropy(scores, labels.cuda(non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(loss.item().hex())


def losses(folder, *launcher):
    command = [sys.executable, *launcher, __file__, folder]
    environment = os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    return subprocess.check_output(command, env=environment, text=True).split()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as folder:
            write_photos(Path(folder))
            expected = losses(folder)
            assert len(set(expected)) == 24
            assert losses(folder, "-m", "potluck", "run") == expected
        print("ok: all 24 losses have the same bits")
