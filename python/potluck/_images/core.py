"""A native stand-in for Pillow's compiled image, which its Python methods call `self.im`.

Pillow's method checks the arguments, copies `info` and picks the operation. Whatever has no kernel,
or is refused by its kernel, goes to the compiled image, so every error is Pillow's too.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image

from potluck._images import checks, deferred, scope
from potluck._images.deferred import COMPILED, DEFERRAL, Deferral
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
            if name in checks.passed or checks.is_native(name):
                try:
                    return method(core, *arguments)
                except REFUSALS:
                    pass
            return getattr(core.compiled(), method.__name__)(*arguments)

        return call

    return decorate


class Core(Deferral):
    """A kernel's result is a new one, which goes on to be the deferral of the new image."""

    readonly = 0
    pixels: Pixels

    def __init__(self, mode: str, pixels: Pixels) -> None:
        self.mode, self.pixels, self.size = mode, pixels, pixels.size

    @property
    def bands(self) -> int:
        return 1 if self.mode == "L" else 3

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compiled(), name)

    def pixel_access(self, readonly: int) -> None:
        """Pillow's methods may call `load()` on a new image, and ignore the result."""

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
        return Core(self.mode, resized(self.pixels, size, filter, edges))

    @_kernel("bands")
    def convert(self, mode: str, dither: int = 0) -> "Core":
        if "HSV" in (self.mode, mode) and not checks.is_native("hsv"):
            raise ValueError(mode)
        return Core(mode, _CONVERSIONS[self.mode, mode](self.pixels))

    @_kernel("bands")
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


def resized(pixels: Pixels, size: tuple[int, int], filter: int, edges: Sequence[float]) -> Pixels:
    if filter not in (_LANCZOS, _BILINEAR, _BICUBIC):
        raise ValueError(filter)
    width, height = pixels.size
    narrower, lower = width - size[0], height - size[1]
    goes_down_first = lower > max(0, 2 * narrower) and checks.may_resize_down_first()
    return pixels.resize(size, filter, edges, goes_down_first)


def _pair(radii: Sequence[float] | float) -> Sequence[float]:
    """Pillow 10.0 passes one radius for both directions."""
    return (radii, radii) if isinstance(radii, int | float) else radii


class _Source(Core):
    """Stands for the compiled image of `image`, whose pixels are copied only for a kernel."""

    def __init__(self, image: Image.Image) -> None:
        self.mode, self.size, self._image = image.mode, image.size, image

    @property
    def pixels(self) -> Pixels:  # type: ignore[override]
        return deferred.pixels_of(self._image)

    def compiled(self) -> Any:
        return self._image.im


class _Twin(Image.Image):
    """A loaded, plain image as Pillow's methods see it when they run natively."""

    def __init__(self, image: Image.Image) -> None:
        self.__dict__ = {**image.__dict__, COMPILED: _Source(image)}

    def load(self) -> None:
        pass


def run_natively(
    method: scope.Function, image: Image.Image, /, *arguments: Any, **options: Any
) -> Any:
    result = method(_Twin(image), *arguments, **options)
    for made in result if type(result) is tuple else (result,):
        if type(made) is Image.Image and type(made.__dict__.get(COMPILED)) is Core:
            made.__dict__[DEFERRAL] = made.__dict__.pop(COMPILED)
    return result
