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
DEFERRAL = "_potluck_deferral"


class Deferral:
    """The pixels of one image. It is also what `load()` returns, which few callers use."""

    pixels: Pixels | None
    """None once Pillow has the pixels, and may change them."""
    mode: str
    _compiled: Any = None
    _access: Any = None

    def __init__(self, mode: str, pixels: Pixels, compiled: Any = None) -> None:
        """`compiled` has the same pixels, and nobody else has it."""
        self.mode, self.pixels, self._compiled = mode, pixels, compiled

    def compiled(self) -> Any:
        if (pixels := self.pixels) and self._compiled is None:
            with scope.pillow_only():
                made = Image.frombytes(self.mode, pixels.size, pixels.tobytes()).im
            # Another thread may have been quicker.
            if self._compiled is None:
                self._compiled = made
        self.pixels = None
        return self._compiled

    def __getitem__(self, place: tuple[int, int]) -> Any:
        return (self._access or self._make_access())[place]

    def __setitem__(self, place: tuple[int, int], color: Any) -> None:
        (self._access or self._make_access())[place] = color

    def _make_access(self) -> Any:
        self._access = self.compiled().pixel_access(0)
        return self._access


class _MadeWhenRead:
    """Python looks here only for an image that lacks the attribute, so no other is affected."""

    def __get__(self, image: Image.Image | None, _: type) -> Any:
        state = {} if image is None else image.__dict__
        if deferral := state.get(DEFERRAL):
            state.setdefault(COMPILED, deferral.compiled())
            state.pop(DEFERRAL, None)
        if COMPILED not in state:
            raise AttributeError(COMPILED)
        return state[COMPILED]


# This stays for good, because a dataset may keep a deferred image.
setattr(Image.Image, COMPILED, _MadeWhenRead())


def native_pixels(image: Image.Image) -> Pixels | None:
    """The pixels of an image that is deferred. A file is loaded first, as any method would."""
    state = image.__dict__
    if type(image) is not Image.Image:
        if not has_pillows_class(image):
            return None
        if state.get("tile"):
            image.load()
    return None if COMPILED in state or DEFERRAL not in state else state[DEFERRAL].pixels


def defer(image: Image.Image, pixels: Pixels, compiled: Any = None) -> Image.Image:
    image.__dict__[DEFERRAL] = Deferral(image.mode, pixels, compiled)
    image.__dict__.pop(COMPILED, None)
    return image


def has_pillows_class(image: object) -> bool:
    """A class of the user's may override anything, so its images are left to Pillow."""
    return type(image).__module__.startswith("PIL.")


def is_plain(image: Any) -> bool:
    """Whether the kernels know this kind of image."""
    return has_pillows_class(image) and getattr(image, "mode", "") in MODES


def pixels_of(image: Image.Image) -> Pixels:
    """The pixels of a plain image. If they are Pillow's, this copies them."""
    pixels = native_pixels(image)
    return pixels or Pixels.over(np.frombuffer(image.tobytes(), np.uint8), image.size)


def load(original: scope.Function) -> scope.Function:
    def load(image: Image.Image) -> Any:
        state = image.__dict__
        return original(image) if COMPILED in state or DEFERRAL not in state else state[DEFERRAL]

    return load
