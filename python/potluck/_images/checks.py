"""Compares each kernel with the installed Pillow, once in a process, before its first use.

Pillow's rounding differs between versions, forks and compilers. A kernel that disagrees stays off.
"""

import functools
import hashlib
import io
import threading
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageFilter, _imaging

from potluck._images import deferred, scope
from potluck._native import Pixels

Results = Iterator[Image.Image]
_WIDTH, _HEIGHT = 67, 45
_BILINEAR, _BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
_LANCZOS = Image.Resampling.LANCZOS


def _noise(mode: str = "RGB", size: tuple[int, int] = (_WIDTH, _HEIGHT)) -> Image.Image:
    """It comes from a hash, so that no random generator is touched."""
    return Image.frombytes(mode, size, hashlib.shake_128().digest(size[0] * size[1] * len(mode)))


def _decode(image: Image.Image) -> Results:
    from PIL.JpegImagePlugin import JpegImageFile

    # The larger image has so many codes that Potluck reads them itself.
    large = _noise(size=(120, 100))
    for source, subsampling in ((image, 0), (image, 1), (large, 2), (_noise("L"), 0)):
        # Given a name, Pillow imports no plugin for another format.
        (file := io.BytesIO()).name = "check.jpg"
        source.save(file, subsampling=subsampling, quality=98)
        file.seek(0)
        yield JpegImageFile(file).crop((33, 17, 48, 32))


def _crop(image: Image.Image) -> Results:
    yield image.crop((3, 5, 60, 41)).copy()
    yield Image.new("RGB", (3, 2), "tan")
    yield from map(image.transpose, Image.Transpose)


def _resize(image: Image.Image) -> Results:
    # Which pass comes first changes between the second size and the third.
    for size in ((23, 31), (57, 25), (57, 24), (80, 44), (80, 50)):
        yield image.resize(size, _BILINEAR)
    yield image.resize((50, 29), _BICUBIC, (1.25, 2.5, 60.75, 41.125))
    yield image.resize((31, 47), _LANCZOS)


def _affine(image: Image.Image) -> Results:
    # On the diagonal the two large products cancel, unless a compiler has fused one of them with
    # the addition. Such a build differs too rarely for ordinary numbers to show it.
    large = 2.0**53 - 1
    for resample in (_BILINEAR, _BICUBIC):
        yield image.rotate(17, resample, fillcolor=(1, 2, 3))
        for matrix in ((1, 0.3, 0.25, 0, 1, 0), (large, -large, 30, 0, 1, 0)):
            yield image.transform((40, 40), Image.Transform.AFFINE, matrix, resample)


def _blend(image: Image.Image) -> Results:
    # Tenths bring many results to within rounding of a whole number, or of a half.
    for alpha in (0.1, 0.3, 0.7, 0.9, 1.1, 1.9, -0.3):
        yield Image.blend(_noise("L").convert("RGB"), image, alpha)


def _sharpen(image: Image.Image) -> Results:
    yield image.filter(ImageFilter.SMOOTH)
    yield image.filter(ImageFilter.Kernel((3, 3), [1, -2, 3, 0, 4, 1, 2, 2, -1], 10, 3))


def _blur(image: Image.Image) -> Results:
    for blur in (ImageFilter.GaussianBlur(0.3), ImageFilter.GaussianBlur(1.9)):
        yield image.filter(blur)
    yield image.filter(ImageFilter.BoxBlur(2.5))


def _bands(image: Image.Image) -> Results:
    yield image.convert("L").convert("RGB")
    yield Image.merge("RGB", image.split()[::-1])


def _hsv(image: Image.Image) -> Results:
    yield image.convert("HSV")
    yield Image.merge("HSV", image.split()).convert("RGB")


def _levels(image: Image.Image) -> Results:
    yield image.point([count % 256 for count in image.histogram()])


_OF_INTEGERS = (_decode, _crop, _resize, _bands, _levels)
# Floats round differently in a build with fused multiplications, which `_affine` shows for sure.
_OF_FLOATS = (_blend, _sharpen, _blur, _hsv)
KERNELS: dict[str, Callable[[Image.Image], Results]] = {
    check.__name__.lstrip("_"): check for check in (*_OF_INTEGERS, _affine, *_OF_FLOATS)
}

passed: set[str] = set()
_objections: dict[str, str | None] = {}


class _Trial(threading.local):
    kernel: str | None = None


_trial = _Trial()


def is_native(kernel: str) -> bool:
    return kernel == _trial.kernel or objection(kernel) is None


def objection(kernel: str) -> str | None:
    """Why the kernel is off."""
    if kernel not in _objections:
        _objections[kernel] = _compare(kernel)
        if _objections[kernel] is None:
            passed.add(kernel)
    return _objections[kernel]


def _compare(kernel: str) -> str | None:
    if scope.is_turned_off():
        return f"{scope.NATIVE_VARIABLE} turns it off"
    if KERNELS[kernel] in _OF_FLOATS and objection("affine"):
        return "this Pillow may round floats in another way"
    outer, _trial.kernel = _trial.kernel, kernel
    try:
        with scope.pillow_only():
            expected = list(KERNELS[kernel](_noise()))
        with scope.Native():
            scope.thread.cache = False
            results = list(KERNELS[kernel](deferred.defer(_noise(), deferred.pixels_of(_noise()))))
            if not all(map(deferred.native_pixels, results)):
                return "this Pillow works in another way"
            return None if results == expected else "this Pillow gives other bits"
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        _trial.kernel = outer


@functools.cache
def may_resize_down_first() -> bool:
    """Whether Pillow's compiled resize starts with the height, if that shrinks much more."""
    image, size, edges = _noise("L"), (_WIDTH + 9, 9), (0, 0, _WIDTH, _HEIGHT)
    pixels = Pixels.over(np.frombuffer(image.tobytes(), np.uint8), image.size)
    ours = pixels.resize(size, _BILINEAR, edges, goes_down_first=True)
    return bytes(image.im.resize(size, _BILINEAR, edges)) == ours.tobytes()


@functools.cache
def rounds_blends() -> bool:
    """Whether Pillow's compiled blend rounds to the nearest level, as it does since 13.1."""
    black, darkest_grey = (Image.frombytes("L", (1, 1), bytes([level])).im for level in (0, 1))
    return bytes(_imaging.blend(black, darkest_grey, 0.75)) == bytes([1])
