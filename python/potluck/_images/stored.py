"""Keeps decoded pixels in `potluck.cache`.

An image that a script has opened itself is found by the bytes of its file, since those may come
from anywhere. One that `potluck.vision` opens is found by its path, and its file is not read.
"""

import copy
import functools
import io
import os
from typing import Any, NamedTuple

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image, ImageFile, features

from potluck._cache import CachedFunction, checked_options
from potluck._images import deferred, methods, scope
from potluck._native import Pixels


class Entry(NamedTuple):
    header: str
    pixels: NDArray[np.uint8]
    info: dict[Any, Any]
    """What loading adds to `info`. A PNG file may have text after its pixels."""
    state: dict[str, Any]
    """The other attributes that loading changes."""


def header_of(image: ImageFile.ImageFile) -> str:
    """What a script may change between opening and loading, to get other pixels."""
    return repr((type(image).__name__, image.mode, image.size, image.tile))


def decoded(limit: scope.Limit, file: bytes) -> Entry:
    return cached(decoded_pixels, limit)(file, ImageFile.LOAD_TRUNCATED_IMAGES)  # type: ignore[no-any-return]


def in_rgb(limit: scope.Limit, file: str | bytes) -> Image.Image:
    """What opening and converting give. `file` is a path, or a file's bytes."""
    settings = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
    pixels, size, info = cached(rgb_pixels, limit)(file, *settings)
    image = methods.like(Image.Image(), "RGB", Pixels.over(pixels, size))
    image.info = info
    return image


def cached(decode: scope.Function, limit: scope.Limit) -> scope.Function:
    return _wrapper(decode, limit, os.environ.get("POTLUCK_CACHE_DIR"))


@functools.cache
def _wrapper(decode: scope.Function, limit: scope.Limit, directory: object) -> scope.Function:
    """`directory` is a part of the key, so that a script may still set the variable."""
    # Decoding depends on nothing but the file and these libraries, so it needs no rechecks.
    libraries = [features.version(name) for name in (*features.codecs, "libjpeg_turbo", "webp")]
    version = f"2 {PIL.__version__} {libraries}"
    options = checked_options(None if limit is True else limit, version=version)
    return CachedFunction(decode, options._replace(is_read_only=True))


def rgb_pixels(
    file: str | bytes, *settings: object
) -> tuple[NDArray[np.uint8], tuple[int, int], dict[Any, Any]]:
    """Pillow reads its `settings` itself. They are passed to be a part of the key."""
    opened = open(file, "rb") if isinstance(file, str) else io.BytesIO(file)  # noqa: SIM115
    with opened, scope.pillow_only():
        image = Image.open(opened).convert("RGB")
        return np.frombuffer(image.tobytes(), np.uint8), image.size, image.info


def decoded_pixels(file: bytes, loads_truncated: bool) -> Entry:
    """Pillow reads `loads_truncated` itself. It is passed to be a part of the key."""
    with scope.pillow_only():
        image = Image.open(io.BytesIO(file))
        header, info, state = header_of(image), dict(image.info), copy.deepcopy(_state(image))
        pixels = np.frombuffer(image.tobytes(), np.uint8)
    return Entry(header, pixels, _changes(info, image.info), _changes(state, _state(image)))


def _state(image: Image.Image) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(image).items()
        if isinstance(value, None | int | list | dict) and name not in ("info", deferred.COMPILED)
    }


def _changes(before: dict[Any, Any], after: dict[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in after.items() if before.get(name, ...) != value}
