"""Keeps decoded pixels in `potluck.cache`, under the bytes of their file.

So it makes no difference where the bytes came from, and an entry cannot be stale.
"""

import copy
import functools
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image, ImageFile, features

from potluck._cache import cache
from potluck._images import deferred, scope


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
    return decoder(limit)(file, ImageFile.LOAD_TRUNCATED_IMAGES)


@functools.cache
def decoder(limit: scope.Limit) -> Callable[[bytes, bool], Entry]:
    # Decoding depends on nothing but the file and these libraries, so it needs no rechecks.
    libraries = [features.version(name) for name in ("jpg", "libjpeg_turbo", "webp")]
    version = f"2 {PIL.__version__} {libraries}"
    return cache(decoded_pixels, limit=None if limit is True else limit, version=version)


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
