"""Makes a folder of JPEGs out of the photographs that scikit-image ships."""

import importlib.util
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from potluck import _native
from potluck.errors import Internal

# Each photograph is one class. They are read as files, because importing scikit-image is slow.
_PHOTOGRAPHS = [
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "retina.jpg",
    "rocket.jpg",
]
# This is the size of a typical ImageNet file.
_WIDTH, _HEIGHT = 500, 375
_QUALITY = 95


def cut_jpegs(folder: Path, count: int) -> Iterator[Path]:
    """Write `count` crops into one subfolder per photograph, and yield each as it is done."""
    photographs = [(Path(name).stem, _photograph(name)) for name in _PHOTOGRAPHS]

    def cut(index: int) -> Path:
        name, photograph = photographs[index % len(photographs)]
        draw = random.Random(index)
        scale = draw.uniform(0.5, 0.99) * min(
            photograph.width / _WIDTH, photograph.height / _HEIGHT
        )
        width, height = _WIDTH * scale, _HEIGHT * scale
        left = draw.uniform(0, photograph.width - width)
        top = draw.uniform(0, photograph.height - height)
        box = (left, top, left + width, top + height)
        path = folder / name / f"{index:06}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        crop = photograph.resize((_WIDTH, _HEIGHT), Image.Resampling.BILINEAR, box)
        crop.save(path, quality=_QUALITY, subsampling=0)
        return path

    with ThreadPoolExecutor(_native.cpus()) as pool:
        yield from pool.map(cut, range(count))


def _photograph(name: str) -> Image.Image:
    package = importlib.util.find_spec("skimage")
    path = Path(package.origin).parent / "data" / name if package and package.origin else None
    if path is None or not path.is_file():
        raise Internal(f"cannot find scikit-image's {name}; run: pip install -U scikit-image")
    with Image.open(path) as photograph:
        return photograph.convert("RGB")
