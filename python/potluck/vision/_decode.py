"""Decodes with Pillow, as torchvision does, so that every format gives the same pixels.

The whole file is decoded even for a small crop. Stopping early would save little, since all rows
above the crop must be read anyway, and would hide a file that is cut short.
"""

import io
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image, ImageFile

import potluck
from potluck.errors import InvalidArgument

Source = str | os.PathLike[str] | bytes


def decode(source: Source) -> Image.Image:
    is_data = isinstance(source, bytes)
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        try:
            image = Image.open(file)
            image.load()
            return image if image.mode == "RGB" else image.convert("RGB")
        except Exception as error:
            name = "an image in memory" if is_data else repr(os.fspath(source))
            is_kept = isinstance(error, PIL.UnidentifiedImageError | Image.DecompressionBombError)
            raise (type(error) if is_kept else OSError)(f"cannot decode {name}: {error}") from error


def decoded_pixels(source: Source, *settings: object) -> NDArray[np.uint8]:
    """`settings` are those of Pillow that decide what it accepts. They are part of the key."""
    return np.asarray(decode(source))


def cache_options(cache: object) -> dict[str, Any] | None:
    """The arguments for `potluck.cache` that `cache=` stands for."""
    if cache is None or cache is False:
        return None
    if not isinstance(cache, bool | int | float | str):
        raise InvalidArgument(
            f'cache must be True, False or a size such as "50GB", not {cache!r:.80}'
        )
    return {"limit": None if cache is True else cache}


class Decoder:
    def __init__(self, cache: object) -> None:
        self._cached: Callable[..., NDArray[np.uint8]] | None = None
        if options := cache_options(cache):
            # Decoding depends on nothing but the file and Pillow, so it needs no rechecks.
            self._cached = potluck.cache(decoded_pixels, version=f"1 {PIL.__version__}", **options)

    def __call__(self, source: Source) -> Image.Image | NDArray[np.uint8]:
        if self._cached is None:
            return decode(source)
        key = source if isinstance(source, bytes) else os.fspath(source)
        return self._cached(key, ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS)
