"""Each native kernel gives the bits of the installed Pillow."""

import math
import platform
import random

import numpy as np
import pytest
from pictures import as_deferred, assert_as_pillow, assert_kernel, picture, random_box, random_size
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from potluck._images import Native, checks, deferred

pytestmark = pytest.mark.slow

FILTERS = [Image.BILINEAR, Image.BICUBIC, Image.LANCZOS]


@pytest.mark.parametrize("kernel", checks.KERNELS)
def test_a_kernel_is_on_unless_pillow_fuses_its_floats(kernel):
    may_fuse = platform.machine() != "x86_64" and kernel not in (
        "decode",
        "crop",
        "bands",
        "levels",
    )
    assert checks.objection(kernel) is None or may_fuse


def test_crops_and_turns():
    def operation(image, rng):
        for _ in range(rng.randint(1, 4)):
            if rng.random() < 0.5:
                image = image.crop(random_box(rng, image.size))
            else:
                image = image.transpose(rng.randrange(7))
        return image

    assert_kernel("crop", operation, modes=("RGB", "L", "HSV"))


@pytest.mark.parametrize("filter", FILTERS)
def test_resizing(filter):
    def operation(image, rng):
        if rng.random() < 0.5:
            image = image.crop(random_box(rng, image.size))
        box = rng.choice([None, random_box(rng, image.size)])
        if box and rng.random() < 0.5:
            box = box[0] + rng.random() / 2, box[1] + rng.random() / 2, *box[2:]
        gap = rng.choice([None, None, None, 2.0])
        image = image.resize(random_size(rng, 240), filter, box, gap)
        return image.transpose(rng.randrange(7)) if rng.random() < 0.5 else image

    assert_kernel("resize", operation, 600)


@pytest.mark.parametrize("size", [(3000, 2), (2, 3000), (1500, 1100)])
@pytest.mark.parametrize("filter", FILTERS)
def test_resizing_by_large_factors(size, filter):
    image = picture(2, *size)
    assert_as_pillow(lambda: image.resize((3, 2), filter).resize(size[::-1], filter))


@pytest.mark.parametrize("filter", [Image.BILINEAR, Image.BICUBIC])
def test_affine_transforms(filter):
    def operation(image, rng):
        fill = rng.choice([None, 77 if image.mode == "L" else (1, 99, 255)])
        if rng.random() < 0.4:
            return image.rotate(rng.uniform(-200, 200), filter, rng.random() < 0.5, fillcolor=fill)
        matrix = [rng.choice([plain, plain + rng.gauss(0, 0.4)]) for plain in (1, 0, 0, 0, 1, 0)]
        for shift in (2, 5):
            matrix[shift] = rng.choice([0, 3, -0.5, rng.uniform(-40, 40)])
        size = rng.choice([image.size, random_size(rng)])
        return image.transform(size, Image.AFFINE, matrix, filter, fillcolor=fill)

    assert_kernel("affine", operation, 500)


@pytest.mark.parametrize("kind", ["Brightness", "Color", "Contrast", "Sharpness"])
def test_enhancing(kind):
    def operation(image, rng):
        factor = rng.choice([0, 1, rng.randint(-5, 25) / 10, rng.uniform(0, 2), rng.uniform(0, 2)])
        return getattr(ImageEnhance, kind)(image).enhance(factor)

    assert_kernel("blend", operation)


def test_filters_of_three_by_three():
    def operation(image, rng):
        weights = [rng.choice([rng.randint(-4, 9), rng.uniform(-1, 2)]) for _ in range(9)]
        own = ImageFilter.Kernel((3, 3), weights, rng.uniform(1, 20), rng.choice([0, 128, -3.5]))
        stock = [ImageFilter.SMOOTH, ImageFilter.SHARPEN, ImageFilter.EMBOSS, ImageFilter.CONTOUR]
        return image.filter(rng.choice([own, rng.choice(stock)]))

    assert_kernel("sharpen", operation)


@pytest.mark.parametrize("kind", [ImageFilter.GaussianBlur, ImageFilter.BoxBlur])
def test_blurs(kind):
    def operation(image, rng):
        radius = rng.choice([rng.uniform(0, 2), rng.uniform(0, 12), rng.randrange(4), 200])
        return image.filter(kind(radius))

    assert_kernel("blur", operation)


def test_tables_and_histograms():
    def operation(image, rng):
        steps = [ImageOps.autocontrast, ImageOps.equalize, ImageOps.invert, ImageOps.solarize]
        steps.append(lambda image: ImageOps.posterize(image, rng.randint(1, 8)))
        steps.append(lambda image: image.point(lambda level: level * 1.7 - 60))
        return rng.choice(steps)(image)

    assert_kernel("levels", operation)


def test_bands_and_modes():
    def operation(image, rng):
        bands = list(image.convert(rng.choice(["RGB", "HSV"])).split())
        rng.shuffle(bands)
        return Image.merge(rng.choice(["RGB", "HSV"]), bands).convert("RGB").convert("L")

    assert_kernel("hsv", operation, modes=("RGB",))


@pytest.mark.parametrize(("source", "target"), [("RGB", "HSV"), ("HSV", "RGB"), ("RGB", "L")])
def test_every_colour(source, target):
    colours = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(-1, 4)[:, :3]
    image = Image.frombytes(source, (4096, 4096), colours.tobytes())
    with Native():
        result = as_deferred(image).convert(target)
        assert bool(deferred.native_pixels(result)) == checks.is_native(
            "bands" if target == "L" else "hsv"
        )
    is_same = result.tobytes() == image.convert(target).tobytes()
    assert is_same


ODD_CALLS = {
    "a crop past the edge": lambda image: image.crop((-3, -3, 50, 9)),
    "an empty crop": lambda image: image.crop((4, 4, 4, 9)).resize((3, 3)),
    "a reversed crop": lambda image: image.crop((9, 0, 4, 9)),
    "a crop in fractions": lambda image: image.crop((0.5, 1.5, 7.4, 8.6)),
    "a huge crop": lambda image: image.crop((0, 0, 10**5, 10**5)),
    "no size": lambda image: image.resize((0, 5)),
    "a negative size": lambda image: image.resize((-1, 5)),
    "a size in floats": lambda image: image.resize((4.0, 5.0)),
    "a size in a list": lambda image: image.resize([4, 5]),
    "a size from NumPy": lambda image: image.resize(tuple(np.array([4, 5]))),
    "a box past the edge": lambda image: image.resize((4, 5), box=(0, 0, 99, 99)),
    "an empty box": lambda image: image.resize((4, 5), box=(3, 3, 3, 3)),
    "no such filter": lambda image: image.resize((4, 5), 17),
    "the nearest pixel": lambda image: image.resize((4, 5), Image.NEAREST),
    "Hamming's filter": lambda image: image.resize((4, 5), Image.HAMMING),
    "no such turn": lambda image: image.transpose(9),
    "no such mode": lambda image: image.convert("XYZ"),
    "a palette": lambda image: image.convert("P").convert("RGB"),
    "a matrix": lambda image: image.convert("L", (0.3, 0.3, 0.4, 0)),
    "alpha": lambda image: image.convert("RGBA").resize((4, 5)),
    "a short table": lambda image: image.point([1, 2, 3]),
    "a short matrix": lambda image: image.transform((9, 9), Image.AFFINE, (1, 0), Image.BILINEAR),
    "a far matrix": lambda image: image.transform((9, 9), 0, (1e300, 0, 0, 0, 1, 0), Image.BICUBIC),
    "no number": lambda image: image.transform((9, 9), 0, (math.nan, 0, 0, 0, 1, 0), Image.BICUBIC),
    "edges between pixels": lambda image: image.crop((0.5, 1.5, 6.5, 7.5)),
    "perspective": lambda image: image.transform((9, 9), 2, (1, 0, 0, 0, 1, 0, 0.01, 0), 2),
    "unequal sizes": lambda image: Image.blend(image, image.resize((4, 5)), 0.5),
    "unequal modes": lambda image: Image.blend(image, image.convert("L"), 0.5),
    "a huge factor": lambda image: Image.blend(image, image.transpose(0), 1e30),
    "two bands": lambda image: Image.merge("RGB", image.split()[:2]),
    "a negative radius": lambda image: image.filter(ImageFilter.BoxBlur(-1)),
    "a divisor of zero": lambda image: image.filter(ImageFilter.Kernel((3, 3), [1] * 9, 1e-30)),
    "five by five": lambda image: image.filter(ImageFilter.BLUR),
    "a median": lambda image: image.filter(ImageFilter.MedianFilter(3)),
    "a masked histogram": lambda image: image.histogram(image.convert("L")),
    "other raw bytes": lambda image: image.tobytes("raw", "BGR"),
}


@pytest.mark.parametrize("name", ODD_CALLS)
def test_what_has_no_kernel_gets_pillows_result_or_error(name):
    image, sources = picture(1, 20, 14), iter([lambda image: image, as_deferred])
    assert_as_pillow(lambda: ODD_CALLS[name](next(sources)(image)))


@pytest.mark.parametrize("mode", ["1", "P", "LA", "RGBA", "CMYK", "YCbCr", "I", "F"])
def test_other_modes_stay_with_pillow(mode):
    image = picture(1, 30, 20, mode)
    for seed in range(5):
        size = random_size(random.Random(seed))
        assert not assert_as_pillow(lambda: image.resize(size).rotate(9, Image.BILINEAR))  # noqa: B023
