"""An ordinary Pillow image whose pixels are native until Pillow asks for them.

Its class is Pillow's own. It only lacks the attribute that holds the compiled image, and the first
code that reads that attribute makes it. From then on the image is like any other, so whatever
Potluck does not know, such as drawing on it, works as ever.
"""

from typing import Any

import numpy as np
from PIL import Image

from potluck._images import scope
from potluck._native import Pixels

MODES = ("RGB", "L", "HSV")
COMPILED = "_im" if isinstance(vars(Image.Image).get("im"), property) else "im"
"""The attribute that holds the compiled image. It was renamed in Pillow 11."""
_DEFERRAL = "_potluck_deferral"


class _Deferral:
    """The pixels of one image. It is also what `load()` returns, which few callers use."""

    __slots__ = ("_access", "_compiled", "mode", "pixels")

    def __init__(self, mode: str, pixels: Pixels) -> None:
        self.mode = mode
        self.pixels: Pixels | None = pixels
        self._compiled: Any = None
        self._access: Any = None

    def compiled(self) -> Any:
        if pixels := self.pixels:
            made = compiled(self.mode, pixels)
            # Another thread may have been quicker.
            if self._compiled is None:
                self._compiled, self._access, self.pixels = made, made.pixel_access(0), None
        return self._compiled

    def __getitem__(self, place: tuple[int, int]) -> Any:
        if self.pixels:
            self.compiled()
        return self._access[place]

    def __setitem__(self, place: tuple[int, int], color: Any) -> None:
        if self.pixels:
            self.compiled()
        self._access[place] = color


class _MadeWhenRead:
    """Python looks here only for an image that lacks the attribute, so no other is affected."""

    def __get__(self, image: Image.Image | None, _: type) -> Any:
        state = {} if image is None else vars(image)
        if deferral := state.get(_DEFERRAL):
            state.setdefault(COMPILED, deferral.compiled())
            state.pop(_DEFERRAL, None)
        if COMPILED not in state:
            raise AttributeError(COMPILED)
        return state[COMPILED]


# This stays for good, because a dataset may keep a deferred image.
setattr(Image.Image, COMPILED, _MadeWhenRead())


def deferral_of(image: object) -> _Deferral | None:
    state = getattr(image, "__dict__", {})
    return None if COMPILED in state else state.get(_DEFERRAL)


def native_pixels(image: object) -> Pixels | None:
    """The pixels of a deferred image."""
    return deferral.pixels if (deferral := deferral_of(image)) else None


def defer(image: Image.Image, pixels: Pixels) -> Image.Image:
    vars(image)[_DEFERRAL] = _Deferral(image.mode, pixels)
    vars(image).pop(COMPILED, None)
    return image


def is_plain(image: Any) -> bool:
    """Whether the kernels know this kind of image. A class of the user's may override anything."""
    return type(image).__module__.startswith("PIL.") and getattr(image, "mode", "") in MODES


def pixels_of(image: Image.Image) -> Pixels:
    """The pixels of a plain image. If they are Pillow's, this copies them."""
    if (pixels := native_pixels(image)) is None:
        image.load()
        pixels = native_pixels(image)
    return pixels or Pixels.over(np.frombuffer(image.tobytes(), np.uint8), image.size)


def compiled(mode: str, pixels: Pixels) -> Any:
    """A copy of the pixels as Pillow's compiled image."""
    with scope.pillow_only():
        return Image.frombytes(mode, pixels.size, pixels.tobytes()).im


def load(original: scope.Function) -> scope.Function:
    def load(image: Image.Image) -> Any:
        return deferral_of(image) or original(image)

    return load
