"""Trials that differ in their augmentation and run one after another, and decode each image once.

    python examples/augmentation_sweep.py

Only the decoding is cached. The augmentation comes after it, so it is new in every epoch.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from stripes import CLASSES, SIDE, Stripes

import potluck

IMAGES, HELD_OUT, EPOCHS = 768, 192, 3
NOISE_LEVELS = (0.0, 0.1, 0.3, 1.0)


def write_jpegs(folder):
    """Stands in for a folder of photographs. Returns each file with its label."""
    stripes, samples = Stripes(IMAGES, augment=False), []
    for index in range(IMAGES):
        values, label = stripes[index]
        pixels = np.clip(128 + 12 * values, 0, 255).astype(np.uint8).reshape(SIDE, SIDE)
        samples.append((folder / f"{index}.jpg", label))
        Image.fromarray(pixels).resize((256, 256), Image.Resampling.NEAREST).save(samples[-1][0])
    return samples


@potluck.cache
def decode(path):
    with Image.open(path) as image:
        small = image.resize((SIDE, SIDE), Image.Resampling.BOX)
    return (torch.from_numpy(np.array(small)).flatten() - 128.0) / 36


class Photos:
    def __init__(self, samples, noise=0.0):
        self.samples, self.noise = samples, noise

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        image = decode(path)
        return image + self.noise * torch.randn_like(image), label


def trial(samples, noise):
    model = torch.nn.Linear(SIDE * SIDE, CLASSES)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    train = Photos(samples[HELD_OUT:], noise)
    with potluck.DataLoader(train, 32, shuffle=True, num_workers=2) as loader:
        for _ in range(EPOCHS):
            for images, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
    [(images, labels)] = potluck.DataLoader(Photos(samples[:HELD_OUT]), HELD_OUT)
    return (model(images).argmax(1) == labels).float().mean().item()


def main():
    with tempfile.TemporaryDirectory() as folder:
        samples = write_jpegs(Path(folder))
        for noise in NOISE_LEVELS:
            print(f"noise {noise}: accuracy {trial(samples, noise):.2f}")
    stats = decode.stats()
    print(
        f"{stats.hits + stats.misses} images were read, and {stats.misses + stats.rechecks} decoded"
    )


if __name__ == "__main__":
    main()
