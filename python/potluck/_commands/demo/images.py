"""Splits a folder of images into a training set and a test set."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from potluck import _native
from potluck._commands.demo.display import Progress
from potluck.errors import InvalidArgument

FEWEST_IMAGES = 5
_EXTENSIONS = {".jpg", ".jpeg", ".png", ".bmp", ".webp"}

# A file and the number of its class.
Example = tuple[str, int]


def split_images(folder: Path, limit: int, scratch: Path) -> tuple[int, int, int]:
    """Links a fifth of the readable images into `scratch/test`, and the rest into `scratch/train`.

    Returns the numbers of classes, of training images and of test images.
    """
    examples = _readable(_list_examples(folder, limit))
    if len(examples) < FEWEST_IMAGES:
        raise InvalidArgument(
            f"needs {FEWEST_IMAGES} readable images or more, and found {len(examples)}"
        )
    classes = len({label for _, label in examples})
    if classes < 2:
        raise InvalidArgument("needs readable images of at least two classes")
    random.Random(0).shuffle(examples)
    test = len(examples) // 5
    for number, (path, label) in enumerate(examples):
        link = scratch / ("test" if number < test else "train") / str(label) / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return classes, len(examples) - test, test


def _readable(examples: list[Example]) -> list[Example]:
    readable, unreadable = [], []
    pool = ThreadPoolExecutor(_native.cpus())
    with Progress("checking images", len(examples)) as progress, pool:
        for example, decodes in zip(examples, pool.map(_decodes, examples), strict=True):
            if decodes:
                readable.append(example)
            else:
                unreadable.append(example[0])
            progress.advance()
    if unreadable:
        print(f"Skipping {len(unreadable)} that cannot be decoded, such as {min(unreadable)!r}.")
    return readable


def _decodes(example: Example) -> bool:
    try:
        with Image.open(example[0]) as image:
            image.convert("RGB")
    except Exception:  # Pillow's decoders raise many kinds.
        return False
    return True


def _list_examples(folder: Path, limit: int) -> list[Example]:
    """At most `limit` images of `folder`, taken from each class in turn."""
    if not folder.is_dir():
        raise InvalidArgument(f"{str(folder)!r} is not a folder")
    classes = [files for child in sorted(folder.absolute().iterdir()) if (files := _images(child))]
    if len(classes) < 2:
        raise InvalidArgument(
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
