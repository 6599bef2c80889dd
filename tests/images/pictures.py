"""Images and files for the tests, and running one function with and without the native code."""

import io
import random
import struct
import zlib

import numpy as np
from PIL import Image

from potluck._images import Native, checks, deferred


def picture(seed, width, height, mode="RGB"):
    """Noise, black and white cells, or ramps. The first two are the worst cases for a filter."""
    rng = np.random.default_rng(seed)
    if seed % 3 == 1:
        values = rng.integers(0, 256, (height, width, 3), np.uint8)
    elif seed % 3 == 2:
        cells = 255 * rng.integers(0, 2, (height // 3 + 1, width // 3 + 1, 3), np.uint8)
        values = cells.repeat(3, 0).repeat(3, 1)[:height, :width]
    else:
        steps = rng.integers(-2, 3, (height, width, 3))
        values = (steps.cumsum(0) + steps.cumsum(1) + 128).astype(np.uint8)
    if mode == "HSV":
        return Image.frombytes(mode, (width, height), values.tobytes())
    return Image.fromarray(values).convert(mode)


def encoded(image, format="JPEG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def huge_png():
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT")


def random_size(rng, most=150):
    return tuple(rng.choice([rng.randint(1, 9), rng.randint(9, most)]) for _ in range(2))


def random_box(rng, size):
    left, top = (rng.randrange(side) for side in size)
    return left, top, rng.randint(left + 1, size[0]), rng.randint(top + 1, size[1])


def as_deferred(image):
    copy = image.copy()
    return deferred.defer(copy, deferred.pixels_of(copy))


def outcome(make):
    """All that a caller can see of the result or the error, and whether the result was native."""
    try:
        made = make()
    except Exception as error:
        return (type(error), str(error).partition(" <_io.")[0]), False
    if not isinstance(made, Image.Image):
        return made, False
    is_native = deferred.native_pixels(made) is not None
    return (type(made), made.mode, made.size, made.info, made.tobytes()), is_native


def assert_as_pillow(make, why=None, cache=False):
    """Returns whether the result was native."""
    expected, _ = outcome(make)
    with Native(cache):
        result, is_native = outcome(make)
    is_same = result == expected
    assert is_same, (why, repr(result)[:200], repr(expected)[:200])
    return is_native


def assert_kernel(kernel, operation, cases=300, modes=("RGB", "L")):
    """`operation(image, rng)` gives Pillow's result on random images, and mostly natively."""
    native_cases = 0
    for seed in range(cases):
        rng = random.Random(seed)
        image = picture(seed, *random_size(rng), rng.choice(modes))
        image.info["seed"] = seed
        expected, _ = outcome(lambda: operation(image, random.Random(seed)))  # noqa: B023
        with Native():
            source = as_deferred(image)
            result, is_native = outcome(lambda: operation(source, random.Random(seed)))  # noqa: B023
        is_same = result == expected
        assert is_same, seed
        native_cases += is_native
    if checks.is_native(kernel):
        assert native_cases > cases / 2
