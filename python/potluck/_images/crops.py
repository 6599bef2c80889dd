"""Shortcuts for torchvision's `RandomResizedCrop` and `RandomHorizontalFlip`.

When the pixels come from the cache, the Python of these two steps takes longer than the resize. A
shortcut draws the same numbers with fewer calls into torch, and goes straight to the kernel. It is
compared with the installed step before its first use. It stays off if the script has replaced any
function that it would skip.
"""

import contextlib
import functools
import math
import operator
import sys
import threading
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import numpy as np
from PIL import Image

from potluck._images import checks, core, deferred, methods, scope
from potluck._native import Pixels

_MODULE = "torchvision.transforms.transforms"
_ATTEMPTS = 10
# Some versions of Pillow resize a very tall image in another way.
_MAX_TALLNESS = 64
# No crop that is drawn fits into the last two, so they get the central one.
_TRIAL_SIZES = [(16, 12), (11, 17), (13, 13), (40, 6)] * 2 + [(128, 1), (1, 128)]
Box = tuple[int, int, int, int]
"""Left, top, width and height."""


class Shortcut:
    """`skipped` names the functions that the step would call, from torchvision's module."""

    def __init__(
        self, run: Callable[[Any, Any], Any], trial_step: Callable[[Any], Any], *skipped: str
    ) -> None:
        self.run, self._trial_step = run, trial_step
        self._skipped = operator.attrgetter(*skipped)
        self._compared: tuple[object, ...] = ()
        self._agrees = False

    def is_usable(self, cls: type) -> bool:
        try:
            module = sys.modules[_MODULE]
            functions = self._skipped(module)
        except (KeyError, AttributeError):
            return False
        if cls is not vars(module).get(cls.__name__):
            return False
        if functions != self._compared:
            # The comparison rewinds the generator, which would make another thread repeat draws.
            if threading.active_count() > 1 or not _numbers().are_like_new_tensors():
                return False
            self._agrees = all(map(_is_stock, functions)) and self._compare(cls)
            self._compared = functions
        return self._agrees

    def _compare(self, cls: type) -> bool:
        """Whether it gives the step's images, and leaves the generator where the step does."""
        generator = sys.modules["torch"].default_generator
        start = generator.get_state()

        def results(apply: scope.Function) -> list[object]:
            generator.set_state(start)
            images = [Image.frombytes("L", size, bytes(range(256))) for size in _TRIAL_SIZES]
            made = [apply(deferred.defer(it, deferred.pixels_of(it))) for it in images]
            return [*made, generator.get_state().numpy().tobytes()]

        try:
            step = self._trial_step(cls)
            has_kernels = checks.is_native("crop") and checks.is_native("resize")
            return has_kernels and results(functools.partial(self.run, step)) == results(step)
        except Exception:
            return False
        finally:
            generator.set_state(start)


def _is_stock(function: object) -> bool:
    # Unlike `__module__`, this is not copied by `functools.wraps`.
    module = getattr(function, "__globals__", {}).get("__name__", "")
    is_compiled = type(function) is BuiltinFunctionType
    return is_compiled or module.partition(".")[0] in ("torch", "torchvision", "potluck")


class _Numbers(threading.local):
    """Draws into tensors that are kept, since making one costs more than the draw does."""

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._real, self._whole = np.empty(1, np.float32), np.empty(1, np.int64)
        with self._torch.inference_mode(False):
            self._reals, self._wholes = map(self._torch.from_numpy, (self._real, self._whole))

    def are_like_new_tensors(self) -> bool:
        """False if the script has changed torch's default dtype or device."""
        torch = self._torch
        return (
            torch.get_default_dtype() is torch.float32
            and getattr(torch._C, "_get_default_device", str)() == "cpu"
            and not torch.overrides.has_torch_function_unary(self._reals)
        )

    def uniform(self, low: float, high: float) -> float:
        self._reals.uniform_(low, high)
        return self._real.item()

    def log_uniform(self, low: float, high: float) -> float:
        self._reals.uniform_(*_logarithms(low, high)).exp_()
        return self._real.item()

    def below(self, end: int) -> int:
        self._wholes.random_(end)
        return self._whole.item()


_numbers = functools.cache(_Numbers)


@functools.lru_cache
def _logarithms(*values: float) -> list[float]:
    return list(sys.modules["torch"].tensor(values).log().tolist())


def _native_pixels(image: Any) -> Pixels | None:
    is_known = type(image) is Image.Image and _numbers().are_like_new_tensors()
    return deferred.native_pixels(image) if is_known else None


def _resized_crop(step: Any, image: Any) -> Any:
    torchvision, size = sys.modules[_MODULE].F, step.size
    filter = torchvision.pil_modes_mapping.get(step.interpolation)
    is_known = (
        type(size) in (tuple, list)
        and list(map(type, size)) == [int, int]
        and len(step.ratio) == 2
        and {int, float}.issuperset(map(type, step.ratio))
        and filter is not None
        and step.antialias is not False
        and "get_params" not in vars(step)
    )
    if not (pixels := is_known and _native_pixels(image)):
        return step(image)
    left, top, width, height = _drawn_box(step, *pixels.size) or _central_box(step, *pixels.size)
    # Pillow warns of a crop that is larger than its limit.
    if height <= _MAX_TALLNESS * width and width * height <= (Image.MAX_IMAGE_PIXELS or math.inf):
        with contextlib.suppress(*core.REFUSALS):
            part = pixels.view((left, top, left + width, top + height))
            resized = core.resized(part, (size[1], size[0]), filter, (0, 0, width, height))
            return methods.like(image, image.mode, resized)
    return torchvision.resized_crop(image, top, left, height, width, size, step.interpolation)


def _drawn_box(step: Any, full_width: int, full_height: int) -> Box | None:
    numbers = _numbers()
    for _ in range(_ATTEMPTS):
        area = full_width * full_height * numbers.uniform(step.scale[0], step.scale[1])
        ratio = numbers.log_uniform(*step.ratio)
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < width <= full_width and 0 < height <= full_height:
            top = numbers.below(full_height - height + 1)
            return numbers.below(full_width - width + 1), top, width, height
    return None


def _central_box(step: Any, full_width: int, full_height: int) -> Box:
    """The largest part whose shape is allowed."""
    width, height = full_width, full_height
    if width / height < min(step.ratio):
        height = round(width / min(step.ratio))
    elif width / height > max(step.ratio):
        width = round(height * max(step.ratio))
    return (full_width - width) // 2, (full_height - height) // 2, width, height


def _flip(step: Any, image: Any) -> Any:
    # torch would round another probability to its own precision before comparing.
    if not (pixels := type(step.p) is float and step.p == 0.5 and _native_pixels(image)):
        return step(image)
    if _numbers().uniform(0, 1) < 0.5:
        return methods.like(image, image.mode, pixels.turn(True, False, False))
    return image


SHORTCUTS = {
    "RandomResizedCrop": Shortcut(
        _resized_crop,
        lambda cls: cls((5, 7)),
        *(f"RandomResizedCrop.{name}" for name in ("__call__", "forward", "get_params")),
        *("torch.randint", "F.get_dimensions", "F.resized_crop", "F.crop", "F.resize"),
        *("F.F_pil.crop", "F.F_pil.resize", "F.Image.Image.crop", "F.Image.Image.resize"),
    ),
    "RandomHorizontalFlip": Shortcut(
        _flip,
        lambda cls: cls(),
        *("RandomHorizontalFlip.__call__", "RandomHorizontalFlip.forward"),
        *("torch.rand", "F.hflip", "F.F_pil.hflip", "F.Image.Image.transpose"),
    ),
}
"""By the name of the step's class."""
