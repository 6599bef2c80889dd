"""A native stand-in for Pillow's compiled image, which its Python methods call `self.im`.

Pillow's method checks the arguments, copies `info` and picks the operation. Whatever has no kernel,
or is refused by its kernel, goes to the compiled image, so every error is Pillow's too.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image

from potluck._images import checks, deferred
from potluck._native import Pixels

_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
# For each of Pillow's numbers, whether it flips across, flips down and then transposes.
_TURNS = {
    0: (True, False, False),
    1: (False, True, False),
    2: (True, False, True),
    3: (True, True, False),
    4: (False, True, True),
    5: (False, False, True),
    6: (True, True, True),
}
_CONVERSIONS = {
    ("RGB", "L"): Pixels.to_gray,
    ("L", "RGB"): Pixels.gray_to_rgb,
    ("RGB", "HSV"): Pixels.to_hsv,
    ("HSV", "RGB"): Pixels.hsv_to_rgb,
}
REFUSALS = (ValueError, TypeError, OverflowError, LookupError)
"""What a kernel raises for arguments that it does not take."""


def _kernel(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(core: "Core", *arguments: Any) -> Any:
            if checks.is_native(name):
                try:
                    return method(core, *arguments)
                except REFUSALS:
                    pass
            return getattr(core.compiled(), method.__name__)(*arguments)

        return call

    return decorate


class Core:
    readonly = 0

    def __init__(self, mode: str, source: Pixels | Image.Image) -> None:
        self.mode, self.size, self._source = mode, source.size, source
        self.bands = 1 if mode == "L" else 3

    @property
    def pixels(self) -> Pixels:
        source = self._source
        return source if isinstance(source, Pixels) else deferred.pixels_of(source)

    def compiled(self) -> Any:
        source = self._source
        return deferred.compiled(self.mode, source) if isinstance(source, Pixels) else source.im

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compiled(), name)

    def pixel_access(self, readonly: int) -> None:
        """Pillow's methods call `load()`, which calls this, and ignore the result."""

    @_kernel("crop")
    def copy(self) -> "Core":
        return Core(self.mode, self.pixels)

    @_kernel("crop")
    def crop(self, edges: Sequence[int]) -> "Core":
        return Core(self.mode, self.pixels.crop(edges))

    @_kernel("crop")
    def transpose(self, method: int) -> "Core":
        return Core(self.mode, self.pixels.turn(*_TURNS[operator.index(method)]))

    @_kernel("resize")
    def resize(self, size: tuple[int, int], filter: int, edges: Sequence[float]) -> "Core":
        if filter not in (_LANCZOS, _BILINEAR, _BICUBIC):
            raise ValueError(filter)
        narrower, lower = self.size[0] - size[0], self.size[1] - size[1]
        goes_down_first = lower > max(0, 2 * narrower) and checks.may_resize_down_first()
        return Core(self.mode, self.pixels.resize(size, filter, edges, goes_down_first))

    @_kernel("color")
    def convert(self, mode: str, dither: int = 0) -> "Core":
        return Core(mode, _CONVERSIONS[self.mode, mode](self.pixels))

    @_kernel("color")
    def split(self) -> list["Core"]:
        return [Core("L", band) for band in self.pixels.split()]

    @_kernel("levels")
    def point(self, tables: Sequence[int], mode: str | None) -> "Core":
        if mode not in (None, self.mode):
            raise ValueError(mode)
        return Core(self.mode, self.pixels.look_up(tables))

    @_kernel("levels")
    def histogram(self) -> list[int]:
        return self.pixels.histogram()

    @_kernel("sharpen")
    def filter(
        self, size: tuple[int, int], divisor: float, offset: float, kernel: Sequence[float]
    ) -> "Core":
        if tuple(size) != (3, 3):
            raise ValueError(size)
        return Core(self.mode, self.pixels.convolve(kernel, divisor, offset))

    @_kernel("blur")
    def box_blur(self, radii: Sequence[float] | float, passes: int = 1) -> "Core":
        return Core(self.mode, self._blurrable().box_blur(_pair(radii), passes))

    @_kernel("blur")
    def gaussian_blur(self, sigmas: Sequence[float] | float, passes: int = 3) -> "Core":
        return Core(self.mode, self._blurrable().gaussian_blur(_pair(sigmas), passes))

    def _blurrable(self) -> Pixels:
        if self.mode == "HSV":
            raise ValueError(self.mode)
        return self.pixels


def _pair(radii: Sequence[float] | float) -> Sequence[float]:
    """Pillow 10.0 passes one radius for both directions."""
    return (radii, radii) if isinstance(radii, int | float) else radii


def stand_in(image: Image.Image) -> Image.Image:
    """A twin of a loaded, plain image, on which Pillow's methods run natively."""
    twin = Image.Image.__new__(Image.Image)
    vars(twin).update(vars(image))
    vars(twin)[deferred.COMPILED] = Core(image.mode, image)
    return twin


def settled(result: Any) -> Any:
    """What a method of a twin returned, with no `Core` left in it."""
    if type(result) is tuple:
        return tuple(map(settled, result))
    if type(core := getattr(result, "__dict__", {}).get(deferred.COMPILED)) is Core:
        deferred.defer(result, core.pixels)
    return result
