"""The replacements for Pillow's methods. Each function here makes one from the original."""

import contextlib
from collections.abc import Sequence
from typing import Any

from PIL import Image

from potluck._images import checks, deferred
from potluck._images.core import REFUSALS, Core, run_natively
from potluck._images.deferred import native_pixels
from potluck._images.scope import Function, thread
from potluck._native import Pixels

_AFFINE, _BILINEAR, _BICUBIC = 0, 2, 3


def _may_become_native(image: Image.Image) -> bool:
    if native_pixels(image):
        return True
    # The compiled image is missing from a closed image, and is a `Core` in a twin.
    compiled = vars(image).get(deferred.COMPILED)
    return (
        thread.is_native and type(compiled).__name__ == "ImagingCore" and deferred.is_plain(image)
    )


def cheap(original: Function) -> Function:
    """For a method that is not worth a copy of Pillow's pixels."""

    def method(image: Image.Image, /, *arguments: Any, **options: Any) -> Any:
        if not native_pixels(image):
            return original(image, *arguments, **options)
        return run_natively(original, image, *arguments, **options)

    return method


def costly(original: Function) -> Function:
    def method(image: Image.Image, /, *arguments: Any, **options: Any) -> Any:
        if not _may_become_native(image):
            return original(image, *arguments, **options)
        return run_natively(original, image, *arguments, **options)

    return method


def convert(original: Function) -> Function:
    if_costly, if_cheap = costly(original), cheap(original)

    def convert(image: Image.Image, /, mode: str | None = None, *rest: Any, **options: Any) -> Any:
        is_costly = mode == "HSV" or (mode == "RGB" and image.mode in ("HSV", "L"))
        return (if_costly if is_costly else if_cheap)(image, mode, *rest, **options)

    return convert


def point(original: Function) -> Function:
    natively = cheap(original)

    def point(image: Image.Image, /, lut: Any, *rest: Any, **options: Any) -> Any:
        # A handler of the user's is given the image itself.
        is_handler = isinstance(lut, Image.ImagePointHandler)
        return (original if is_handler else natively)(image, lut, *rest, **options)

    return point


def filter(original: Function) -> Function:
    natively = costly(original)

    def apply(image: Image.Image, /, filter: Any) -> Any:
        # A filter of the user's is given the compiled image, and may pass it to compiled code.
        is_stock = getattr(getattr(filter, "filter", None), "__module__", "") == "PIL.ImageFilter"
        return (natively if is_stock else original)(image, filter)

    return apply


def tobytes(original: Function) -> Function:
    def tobytes(image: Image.Image, /, *arguments: Any, **options: Any) -> Any:
        if not (arguments or options) and (pixels := native_pixels(image)):
            return pixels.tobytes()
        return original(image, *arguments, **options)

    return tobytes


def transformer(original: Function) -> Function:
    """`transform`, and so `rotate`, make a new image and have this draw the old one over it."""

    def draw(
        target: Image.Image,
        box: tuple[int, int, int, int],
        source: Image.Image,
        method: int,
        data: Sequence[float],
        resample: int = 0,
        fill: bool = True,
    ) -> Any:
        is_whole = box == (0, 0, *target.size)
        is_known = method == _AFFINE and resample in (_BILINEAR, _BICUBIC) and is_whole
        if is_known and _may_become_native(source) and checks.is_native("affine"):
            with contextlib.suppress(*REFUSALS):
                # With `fill`, Pillow has left the new image's memory as it found it.
                background = Image.new(target.mode, target.size) if fill else target
                pixels = deferred.pixels_of(source).drawn_over(
                    deferred.pixels_of(background), data[:6], resample == _BICUBIC
                )
                deferred.defer(target, pixels)
                return None
        return original(target, box, source, method, data, resample, fill)

    return draw


def new(original: Function) -> Function:
    """Enhancing blends with an image of one colour, whose pixels are not worth copying."""

    def new(mode: str, size: tuple[int, int], color: Any = 0) -> Any:
        image = original(mode, size, color)
        is_known = color is not None and mode in ("RGB", "L") and all(image.size)
        if is_known and thread.is_native and checks.is_native("crop"):
            with contextlib.suppress(*REFUSALS):
                bands = image.im.getpixel((0, 0))
                pixels = Pixels.filled([bands] if mode == "L" else bands, image.size)
                deferred.defer(image, pixels, image.im)
        return image

    return new


def like(image: Image.Image, mode: str, pixels: Pixels) -> Image.Image:
    """A new image with the `info` of another."""
    return deferred.defer(image._new(Core(mode, pixels)), pixels)  # type: ignore[arg-type]


def blend(original: Function) -> Function:
    def blend(im1: Image.Image, im2: Image.Image, alpha: float) -> Any:
        is_known = deferred.is_plain(im1) and deferred.is_plain(im2) and im1.mode == im2.mode
        if is_known and (native_pixels(im1) or native_pixels(im2)) and checks.is_native("blend"):
            with contextlib.suppress(*REFUSALS):
                first, second = deferred.pixels_of(im1), deferred.pixels_of(im2)
                return like(im1, im1.mode, first.blend(second, alpha, checks.rounds_blends()))
        return original(im1, im2, alpha)

    return blend


def merge(original: Function) -> Function:
    def merge(mode: str, bands: Sequence[Image.Image]) -> Any:
        is_known = mode in ("RGB", "HSV") and isinstance(bands, list | tuple)
        is_known = is_known and all(deferred.is_plain(band) and band.mode == "L" for band in bands)
        if is_known and any(map(native_pixels, bands)) and checks.is_native("bands"):
            with contextlib.suppress(*REFUSALS):
                return like(bands[0], mode, Pixels.merge(list(map(deferred.pixels_of, bands))))
        return original(mode, bands)

    return merge
