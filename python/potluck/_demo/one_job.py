"""What the cache and the image path gain a job that has nobody to share with."""

import itertools
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import potluck
from potluck._demo.display import table
from potluck.vision._decode import decode, decoded_pixels
from potluck.vision._draft import Draft

_SIDE, _IMAGES, _SECONDS = 224, 200, 0.7
_MEAN, _STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def _random_box(width: int, height: int) -> tuple[int, int, int, int]:
    wide, tall = (max(1, int(side * random.uniform(0.4, 1))) for side in (width, height))
    return random.randint(0, width - wide), random.randint(0, height - tall), wide, tall


def _with_pillow(image: Image.Image) -> Any:
    left, top, width, height = _random_box(*image.size)
    image = image.crop((left, top, left + width, top + height))
    image = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    planes = np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1), np.float32)
    mean, std = (np.array(each, np.float32).reshape(3, 1, 1) for each in (_MEAN, _STD))
    return (planes / 255 - mean) / std


def _natively(source: Any) -> Any:
    """What `potluck.vision` does for that recipe. The demo must run without torchvision."""
    draft = Draft(source)
    draft.crop(*_random_box(draft.width, draft.height))
    draft.resize(_SIDE, _SIDE, is_bicubic=False)
    draft.form = "floats"
    draft.normalize(_MEAN, _STD)
    return draft.planes()


def _rate(prepare: Callable[[str], Any], paths: list[str]) -> float:
    began, count = time.perf_counter(), 0
    for path in itertools.cycle(paths):
        prepare(path)
        count += 1
        if time.perf_counter() - began >= _SECONDS:
            break
    return count / (time.perf_counter() - began)


def compare_alone(paths: list[str], scratch: Path) -> None:
    paths = paths[:_IMAGES]
    cached = potluck.cache(decoded_pixels, directory=scratch / "cache", version="demo")
    for path in paths:
        cached(path)
    ways: dict[str, Callable[[str], Any]] = {
        "Pillow and NumPy": lambda path: _with_pillow(decode(path)),
        "the image path": lambda path: _natively(decode(path)),
        "the cache, after one epoch": lambda path: _with_pillow(Image.fromarray(cached(path))),
        "both": lambda path: _natively(cached(path)),
    }
    rates = {name: _rate(prepare, paths) for name, prepare in ways.items()}
    plain = next(iter(rates.values()))
    rows = [[name, f"{rate:,.0f}", f"{rate / plain:.1f}"] for name, rate in rates.items()]
    print(
        f"\nA job with nobody to share with gains from `potluck.vision` and `potluck.cache`.\n"
        f"On one core, for a random crop that is resized to {_SIDE} and normalised:\n\n"
        + table([["", "images/s", "times as fast"], *rows])
    )
