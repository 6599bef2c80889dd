"""Opening a file gives Pillow's pixels, `info` and errors, at the same places."""

import random

import pytest
from pictures import assert_as_pillow, encoded, huge_png, opened, picture, random_box, random_size
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from potluck._images import Native

pytestmark = pytest.mark.slow


def random_jpeg(seed):
    """The larger ones have enough codes for Potluck's own reader."""
    rng = random.Random(seed)
    size = random_size(rng) if seed % 2 else (rng.randint(150, 330), rng.randint(150, 260))
    image = picture(seed // 2, *size, rng.choice(["RGB", "RGB", "RGB", "L"]))
    options = {"quality": rng.choice([5, 50, 90, 100]), "subsampling": rng.randrange(3)}
    # Pillow's buffer for optimised tables is too small for noise of a high quality.
    options["optimize"] = options["quality"] <= 50 and rng.random() < 0.5
    if rng.random() < 0.2:
        options["restart_marker_blocks"] = rng.randint(1, 40)
    return encoded(image, **options), size


@pytest.mark.parametrize("first_seed", [0, 200])
def test_regions_of_random_files(first_seed):
    for seed in range(first_seed, first_seed + 200):
        data, size = random_jpeg(seed)
        for box in [(0, 0, *size), *(random_box(random.Random(seed + n), size) for n in (0, 1))]:
            assert assert_as_pillow(lambda: opened(data).convert("RGB").crop(box), (seed, box))  # noqa: B023


def test_several_views_of_one_file():
    def views(data, size, seed):
        rng, image = random.Random(seed), opened(data).convert("RGB")
        return [image.crop(random_box(rng, size)).resize((9, 9)).tobytes() for _ in range(4)]

    for seed in range(40):
        data, size = random_jpeg(seed)
        assert_as_pillow(lambda: views(data, size, seed), seed)  # noqa: B023


def damaged(data, rng):
    data, scan = bytearray(data), data.index(b"\xff\xda")
    kind = rng.choice(["header", "scan", "scan", "marker", "gap", "end", "tail"])
    at = rng.randrange(2, scan + 12) if kind == "header" else rng.randrange(scan, len(data))
    if kind in ("header", "scan"):
        data[at] = rng.choice([0, 255, data[at] ^ 1 << rng.randrange(8), rng.randrange(256)])
    elif kind == "marker":
        data[at:at] = bytes([255, rng.choice([0xD0, 0xD8, 0xD9, 0xC4, 0xFF, 0x01, 0xE1])])
    elif kind == "gap":
        del data[at : max(at, min(len(data) - 2, at + rng.choice([1, 30, 10**6])))]
    elif kind == "end":
        del data[rng.choice([at, -1, -2]) :]
    else:
        data += rng.randbytes(40)
    return bytes(data)


def steps_reached(data, seed):
    """Scripts catch errors around one step, so an error must come from the same step."""
    reached = []
    try:
        reached.append((image := opened(data)).size)
        if image.width * image.height < 10**6:
            reached.append((image := image.convert("RGB")).info)
            reached.append(image.crop(random_box(random.Random(seed), image.size)).tobytes())
    except Exception as error:
        reached.append((type(error), str(error).partition(" <_io.")[0]))
    return reached


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("loads_truncated", [False, True])
def test_damaged_files(monkeypatch, loads_truncated):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", loads_truncated)
    for number in range(60):
        whole, _ = random_jpeg(number)
        for seed in range(20 * number, 20 * number + 20):
            data = damaged(whole, random.Random(seed + 10**6 * loads_truncated))
            assert_as_pillow(lambda: steps_reached(data, seed), seed)  # noqa: B023


def unusual_files():
    image, turned, text = picture(1, 70, 50), Image.Exif(), PngImagePlugin.PngInfo()
    turned[0x0112] = 6
    text.add_text("author", "nobody")
    frames = {"save_all": True, "append_images": [picture(4, 70, 50)]}
    return {
        "exif": encoded(image, exif=turned, dpi=(300, 300), comment="a note", icc_profile=b"icc"),
        "progressive": encoded(image, progressive=True),
        "cmyk": encoded(image.convert("CMYK")),
        "untransformed": encoded(image, keep_rgb=True),
        "mpo": encoded(image, "MPO", **frames),
        "png": encoded(image, "PNG", pnginfo=text, exif=turned, transparency=(1, 2, 3)),
        "png with alpha": encoded(image.convert("RGBA"), "PNG"),
        "png with a palette": encoded(image.convert("P"), "PNG", transparency=3),
        "png of 16 bits": encoded(image.convert("L").convert("I").convert("I;16"), "PNG"),
        "png of one bit": encoded(image.convert("1"), "PNG"),
        "animated png": encoded(image, "PNG", **frames),
        "short png": encoded(image, "PNG")[:-400],
        "huge png": huge_png(),
        "webp": encoded(image, "WEBP", exif=turned),
        "gif": encoded(image, "GIF", **frames),
        "tiff": encoded(image, "TIFF"),
        "empty": b"",
    }


def drafted(image):
    image.draft("L", (20, 20))
    return image.convert("RGB")


def thumbnail(image):
    image.thumbnail((16, 16))
    return image


def last_frame(image):
    image.load()
    image.seek(getattr(image, "n_frames", 1) - 1)
    return image.convert("RGB")


USES = [
    lambda image: image.convert("RGB").resize((30, 20)),
    lambda image: image.load() and image,
    lambda image: (image.load() and None, image.getpalette(), getattr(image, "text", None)),
    ImageOps.exif_transpose,
    drafted,
    thumbnail,
    last_frame,
]


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("name", list(unusual_files()))
def test_unusual_files(name, cache):
    data = unusual_files()[name]
    for number, use in enumerate(USES * 2):
        assert_as_pillow(lambda: use(opened(data)), number, cache)  # noqa: B023


@pytest.mark.parametrize("cache", [False, True])
def test_the_limit_on_pixels_holds_from_the_header(monkeypatch, cache):
    data = encoded(picture(1, 70, 50))
    with Native(cache):
        opened(data).load()
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
        with pytest.raises(Image.DecompressionBombError):
            opened(data)


def test_a_loaded_image_needs_its_file_no_more(tmp_path):
    path = tmp_path / "a.jpg"
    path.write_bytes(data := encoded(picture(1, 70, 50)))
    with Native():
        image = Image.open(path)
        file = image.fp
        image.load()
        assert file.closed
    path.write_bytes(b"")
    assert image.tobytes() == opened(data).tobytes()
