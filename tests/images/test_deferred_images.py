"""An image with native pixels behaves as any other, and the native code keeps to its threads."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pictures import assert_as_pillow, encoded, opened, picture
from PIL import Image, ImageChops, ImageDraw, ImageFile, ImageFilter, ImageOps, ImageStat

from potluck._images import Native, deferred

pytestmark = pytest.mark.slow

DATA = encoded(picture(1, 70, 50), comment="a note")


def in_rgb():
    return opened(DATA).convert("RGB")


def drawn_on(image):
    earlier = image.crop((0, 0, 20, 20))
    ImageDraw.Draw(image).rectangle((2, 2, 9, 9), "red")
    return earlier.tobytes(), image.resize((20, 20)).tobytes()


def written_through_access(image):
    earlier, access = image.copy(), image.load()
    access[3, 4] = 1, 2, 3
    first = image.resize((20, 20)).tobytes()
    access[5, 5] = access[0, 0]
    return earlier.tobytes(), first, image.resize((20, 20)).tobytes()


def pasted(image):
    canvas = Image.new("RGB", (90, 90), "tan")
    blank = canvas.copy()
    canvas.paste(image, (5, 5))
    image.paste(blank.crop((0, 0, 9, 9)))
    return canvas.tobytes(), blank.tobytes(), image.transpose(0).tobytes()


def given_alpha(image):
    image.putalpha(9)
    return image.resize((9, 9))


def closed(image):
    earlier = image.copy()
    image.close()
    return earlier.tobytes(), image.resize((9, 9))


class OwnFilter(ImageFilter.MultibandFilter):
    def filter(self, image):
        return image.chop_invert()


class OwnImage(Image.Image):
    def load(self):
        self.info["loads"] = True
        return super().load()


def of_own_class(image):
    image.__class__ = OwnImage
    return image.resize((9, 9))


USES = {
    "drawn on": drawn_on,
    "written through load()": written_through_access,
    "pasted": pasted,
    "given alpha": given_alpha,
    "closed": closed,
    "of the user's class": of_own_class,
    "filtered by the user": lambda image: image.filter(OwnFilter()),
    "pickled": lambda image: pickle.loads(pickle.dumps(image)),
    "copied": lambda image: drawn_on(copy.copy(image)) + drawn_on(copy.deepcopy(image)),
    "compared": lambda image: (image == image.copy(), image == image.transpose(0)),
    "saved": lambda image: encoded(image, "PNG"),
    "an array": lambda image: (np.array(image).tolist(), np.asarray(image).flags.writeable),
    "one pixel": lambda image: (image.getpixel((3, 4)), image.getbbox(), image.getextrema()),
    "subtracted": lambda image: ImageChops.difference(image, image.transpose(1)),
    "padded": lambda image: ImageOps.expand(image, 3, "blue"),
    "averaged": lambda image: ImageStat.Stat(image).mean,
}


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("name", USES)
def test_an_image_serves_every_use(name, cache):
    for _ in range(2):
        assert_as_pillow(lambda: USES[name](in_rgb()), cache=cache)


@pytest.mark.parametrize("name", USES)
def test_an_image_that_the_dataset_keeps_serves_the_trainer(name):
    with Native():
        kept = in_rgb()
    assert deferred.native_pixels(kept)
    images = iter([in_rgb(), kept])

    def use():
        try:
            return USES[name](next(images))
        except ValueError as error:
            return str(error)

    assert use() == use()


def test_pillow_is_itself_again_afterwards():
    def functions():
        owners = Image, Image.Image, ImageFile.ImageFile
        return [value for owner in owners for value in vars(owner).values() if callable(value)]

    opened(DATA).load()
    before = functions()
    with pytest.raises(KeyError), Native():
        assert functions() != before
        raise KeyError
    assert functions() == before


def test_other_threads_are_left_alone():
    with Native(), ThreadPoolExecutor(1) as pool:
        assert not deferred.native_pixels(pool.submit(lambda: opened(DATA).resize((9, 9))).result())
        assert deferred.native_pixels(opened(DATA).resize((9, 9)))


def test_threads_may_read_one_image():
    def view(image, left):
        with Native():
            return image.crop((left, 0, left + 30, 40)).resize((9, 9)).getpixel((left % 9, 4))

    expected = [view(in_rgb(), left) for left in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            with Native():
                image = in_rgb()
            assert list(pool.map(view, [image] * 16, range(16))) == expected


def test_a_method_that_the_script_replaces_stays_its_own(monkeypatch):
    monkeypatch.setattr(Image.Image, "resize", lambda image, size: image.getpixel((0, 0)))
    assert_as_pillow(lambda: in_rgb().resize((9, 9)))


# This Pillow is a fork whose `blend` rounds in another way.
OTHER_PILLOW = """
from PIL import Image

blend = Image.core.blend
Image.core.blend = lambda first, second, alpha: blend(first, second, alpha + 0.01)
"""
COMPARISON = """
from pictures import *

image = picture(1, 40, 30)
print(assert_as_pillow(lambda: Image.blend(image.resize((9, 9)), image.crop((0, 0, 9, 9)), 0.3)))
print(assert_as_pillow(lambda: opened(encoded(image)).resize((9, 9))))
"""
DOCTOR = """
import sys
from potluck.__main__ import main

sys.argv[1:] = ["doctor"]
main()
"""


def output_of(code):
    command = [sys.executable, "-c", code]
    folder = __file__.rpartition("/")[0]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return " ".join(done.stdout.split())


def test_a_kernel_that_disagrees_turns_itself_off():
    output = output_of(OTHER_PILLOW + COMPARISON + DOCTOR)
    assert output.startswith("False True")
    assert "Native: decode, crop, resize, " in output
    assert "Left to Pillow: blend (this Pillow " in output


@pytest.mark.parametrize("value", ["0", " Off"])
def test_the_variable_turns_all_off(monkeypatch, value):
    monkeypatch.setenv("POTLUCK_NATIVE", value)
    output = output_of(COMPARISON + DOCTOR)
    assert output.startswith("False False") and "Native:" not in output
    assert "hsv (POTLUCK_NATIVE turns it off)" in output


def test_doctor_needs_no_pillow():
    output = output_of("import sys; sys.modules['PIL'] = None" + DOCTOR)
    assert output == "No feeds are running."
