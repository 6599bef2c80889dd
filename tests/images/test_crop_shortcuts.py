"""The shortcuts for the random crop and flip give what torchvision's steps give."""

import functools
import random
import threading
import warnings

import pytest
import torch
from pictures import as_deferred, outcome, picture, random_size
from PIL import Image
from torchvision import transforms
from torchvision.transforms import InterpolationMode, functional, v2

import forked
from potluck._images import Native, crops

pytestmark = pytest.mark.slow


def alone(job):
    """A forked process has one thread, so the shortcuts may be compared there."""
    return forked.together(lambda *_: job(), 1)[0]


def seen(steps, image, seed):
    """The result or error, the warnings, and where the generator is left."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result, _ = outcome(lambda: transforms.Compose(steps)(image))
    return result, [str(it.message) for it in caught], torch.rand(1, device="cpu").item()


def assert_as_torchvision(steps, image, seed=0):
    expected = seen(steps, image, seed)
    with Native():
        is_same = seen(steps, as_deferred(image), seed) == expected
    assert is_same, (steps, image, seed)


def are_usable():
    with Native():
        return [it.is_usable(getattr(transforms, name)) for name, it in crops.SHORTCUTS.items()]


def random_steps(rng, image):
    crop = transforms.RandomResizedCrop(
        rng.choice([16, image.size[::-1], list(random_size(rng, 40))]),
        scale=rng.choice([(0.08, 1.0), (1, 1), (0.9, 3), (0, 0.001)]),
        ratio=rng.choice([(3 / 4, 4 / 3), (1, 1), (1, 2), (3, 9.5), (0.001, 0.01), (-1, 1)]),
        interpolation=rng.choice([*InterpolationMode, *[InterpolationMode.BILINEAR] * 5, 3]),
        antialias=rng.choice([True, True, None, False]),
    )
    return [crop, transforms.RandomHorizontalFlip(rng.choice([0.5, 0.5, 0.3, 1]))]


def test_random_settings_give_torchvisions_images_errors_and_draws():
    def job():
        for seed in range(3000):
            rng = random.Random(seed)
            size = (2, 400) if seed % 50 == 0 else random_size(rng)
            image = picture(seed, *size, rng.choice(["RGB", "L", "HSV"]))
            image.info["seed"] = seed
            assert_as_torchvision(random_steps(rng, image), image, seed)
        return are_usable()

    assert alone(job) == [True, True]


def test_the_stock_steps_do_not_run(monkeypatch):
    def job():
        assert are_usable() == [True, True]
        calls = []
        monkeypatch.setattr(functional, "_log_api_usage_once", calls.append)
        steps = [transforms.RandomResizedCrop(8), transforms.RandomHorizontalFlip()]
        with Native():
            for _ in range(20):
                transforms.Compose(steps)(as_deferred(picture(1, 40, 30)))
        return len(calls)

    assert alone(job) == 0


def test_a_first_use_in_inference_mode_does_not_spoil_later_ones():
    def job():
        crops._numbers.cache_clear()
        steps = [transforms.RandomResizedCrop(8), transforms.RandomHorizontalFlip()]
        with torch.inference_mode():
            assert_as_torchvision(steps, picture(1, 40, 30))
        assert_as_torchvision(steps, picture(1, 40, 30))

    alone(job)


def upside_down(original):
    @functools.wraps(original)
    def replacement(*arguments, **options):
        return original(*arguments, **options).rotate(180)

    return replacement


def corner(*_):
    return 0, 0, 5, 5


def turned(_step, _inputs, result):
    return result.rotate(180)


EDITS = {
    "the class": lambda _: setattr(transforms.RandomResizedCrop, "get_params", corner),
    "the instance": lambda steps: setattr(steps[0], "get_params", corner),
    "a function": lambda _: setattr(functional, "resize", upside_down(functional.resize)),
    "the flip": lambda _: setattr(functional, "hflip", upside_down(functional.hflip)),
    "Pillow": lambda _: setattr(Image.Image, "crop", upside_down(Image.Image.crop)),
    "torch": lambda _: setattr(torch, "randint", lambda *_, **__: torch.zeros(1, dtype=int)),
    "a hook": lambda steps: steps[0].register_forward_hook(turned),
    "a global hook": lambda _: torch.nn.modules.module.register_module_forward_hook(turned),
    "the ratio": lambda steps: setattr(steps[0], "ratio", [2, 3]),
    "the limit": lambda _: setattr(Image, "MAX_IMAGE_PIXELS", 200),
    "the dtype": lambda _: torch.set_default_dtype(torch.float64),
    "the device": lambda _: torch.set_default_device("meta"),
    "v2": lambda steps: steps.insert(0, v2.RandomResizedCrop(20)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_what_the_script_changes_later_takes_effect(edit):
    def job():
        steps = [transforms.RandomResizedCrop(8), transforms.RandomHorizontalFlip()]
        assert are_usable() == [True, True]
        EDITS[edit](steps)
        for seed in range(10):
            assert_as_torchvision(steps, picture(1, 40, 30), seed)

    alone(job)


def test_a_shortcut_that_differs_from_the_installed_step_stays_off(monkeypatch):
    def job():
        monkeypatch.setattr(crops, "_ATTEMPTS", 11)
        monkeypatch.setattr(crops.SHORTCUTS["RandomResizedCrop"], "_compared", ())
        return are_usable()

    assert alone(job) == [False, True]


def test_the_generator_is_not_rewound_under_another_thread(monkeypatch):
    def job():
        for shortcut in crops.SHORTCUTS.values():
            monkeypatch.setattr(shortcut, "_compared", ())
        done = threading.Event()
        (thread := threading.Thread(target=done.wait)).start()
        in_company = are_usable()
        done.set()
        thread.join()
        return in_company, are_usable()

    assert alone(job) == ([False, False], [True, True])
