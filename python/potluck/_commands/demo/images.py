"""A folder of images as a dataset."""

import itertools
import random
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from potluck._commands.demo.errors import DemoError

SIDE = 32
_EXTENSIONS = {".jpg", ".jpeg", ".png", ".bmp", ".webp"}

# A file and the number of its class.
Example = tuple[str, int]


class AugmentedImages:
    """Decodes an image, crops it at random, and flips it half of the time."""

    def __init__(self, examples: list[Example], tally: str) -> None:
        self.examples = examples
        self.tally = tally

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.examples[index]
        with open(self.tally, "ab", buffering=0) as tally:
            tally.write(b".")  # The file's size counts the decodes of all processes.
        pixels = load(path, random.uniform(0.6, 1), random.random(), random.random())
        return (np.fliplr(pixels).copy() if random.random() < 0.5 else pixels), label


def load(path: str, share: float = 0.8, across: float = 0.5, down: float = 0.5) -> Any:
    """A crop that spans `share` of each side, as a small RGB array. By default, the centre."""
    with Image.open(path) as file:
        image = file if file.mode == "RGB" else file.convert("RGB")
        width, height = max(1, int(image.width * share)), max(1, int(image.height * share))
        left, top = int((image.width - width) * across), int((image.height - height) * down)
        box = (left, top, left + width, top + height)
        return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box))


def list_examples(folder: Path, limit: int) -> list[Example]:
    """At most `limit` images of `folder`, taken from each class in turn."""
    if not folder.is_dir():
        raise DemoError(f"{str(folder)!r} is not a folder")
    classes = [files for child in sorted(folder.absolute().iterdir()) if (files := _images(child))]
    if len(classes) < 2:
        raise DemoError(
            f"{str(folder)!r} needs at least two subfolders of images, one per class, "
            f"and has {len(classes)}"
        )
    for files in classes:
        random.Random(0).shuffle(files)
    rounds = itertools.zip_longest(*classes)
    examples = ((str(path), label) for row in rounds for label, path in enumerate(row) if path)
    return list(itertools.islice(examples, limit))


def _images(folder: Path) -> list[Path]:
    if folder.name.startswith(".") or not folder.is_dir():
        return []
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in _EXTENSIONS and not path.name.startswith(".") and path.is_file()
    )
