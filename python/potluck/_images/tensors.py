"""torchvision's conversion to a tensor and normalising, in one pass.

These steps map each byte to a value that depends on its band alone. So the steps themselves are run
once, on an image that has every byte, and their result is the table for all other images.
"""

import functools
import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from potluck._images import crops, deferred, scope
from potluck._native import Pixels
from potluck._samples import unwritten

_STOCK_MODULES = ("torchvision.transforms.", "timm.data.transforms")
# Each step, with the attributes that decide what it does.
_SETTINGS = {
    "ConvertImageDtype": ("dtype",),
    "MaybePILToTensor": (),
    "MaybeToTensor": (),
    "Normalize": ("mean", "std"),
    "PILToTensor": (),
    "ToDtype": ("dtype", "scale"),
    "ToImage": (),
    "ToPureTensor": (),
    "ToTensor": (),
}
_MAX_TABLES = 64


class _Form(NamedTuple):
    cls: type
    bands: int
    is_planar: bool


class _Table(NamedTuple):
    form: _Form
    values: NDArray[np.float32]


_tables: dict[Hashable, _Table | None] = {}


@functools.cache
def is_stock(cls: type) -> bool:
    """Whether the class is torchvision's or timm's, and the script has replaced nothing in it."""
    methods = (getattr(cls, name, cls) for name in ("forward", "transform"))
    return all(part.__module__.startswith(_STOCK_MODULES) for part in (cls, *methods)) and (
        cls.__call__.__module__.startswith((*_STOCK_MODULES, "torch."))
    )


def is_pointwise(step: object) -> bool:
    cls: type = type(step)
    if cls.__name__ not in _SETTINGS or not is_stock(cls):
        return False
    return not _has_hooks(step)


def _has_hooks(step: object) -> bool:
    own = vars(step)
    if own.get("_forward_hooks") or own.get("_forward_pre_hooks") or "forward" in own:
        return True
    modules = sys.modules["torch.nn.modules.module"]
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)


class _Composed:
    """A `Compose` as its own method sees it, with other steps."""

    def __init__(self, compose: object, transforms: list[Any]) -> None:
        self._compose, self.transforms = compose, transforms

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compose, name)


def compose(original: scope.Function) -> scope.Function:
    is_on = not scope.is_turned_off()

    def call(self: Any, /, *inputs: Any, **options: Any) -> Any:
        if is_on and scope.thread.is_native and len(inputs) == 1 and type(self.transforms) is list:
            steps = _quicker_steps(self.transforms)
            if self is unwritten.thread.transform and steps and type(steps[-1]) is _Run:
                cls: type = type(self)
                steps[-1].is_last = is_stock(cls) and not _has_hooks(self)
            self = _Composed(self, steps)
        return original(self, *inputs, **options)

    return call


def _quicker_steps(steps: list[Any]) -> list[Any]:
    # The steps are read anew for each image, because scripts change them between epochs.
    joined: list[Any] = []
    for step in steps:
        shortcut = crops.SHORTCUTS.get(type(step).__name__)
        if shortcut and shortcut.is_usable(type(step)) and not _has_hooks(step):
            joined.append(functools.partial(shortcut.run, step))
        elif not is_pointwise(step):
            joined.append(step)
        elif joined and type(joined[-1]) is _Run:
            joined[-1].append(step)
        else:
            joined.append(_Run([step]))
    return joined


class _Run(list[Any]):
    """Pointwise steps that follow each other."""

    is_last = False
    """Whether their result goes to Potluck's own code, and may be left unwritten."""

    def __call__(self, value: Any) -> Any:
        form = _form_of(value)
        if not (table := form and self._table(form)):
            return self._step_by_step(value)
        if form.cls is Image.Image:
            pixels = deferred.pixels_of(value)
            is_plain = table.form.is_planar and table.form.cls is sys.modules["torch"].Tensor
            if self.is_last and is_plain:
                return unwritten.Unwritten(pixels, table.values)
        else:
            data = (value if form.is_planar else value.permute(1, 2, 0)).numpy().reshape(-1)
            pixels = Pixels.over(data, (value.shape[2], value.shape[1]), form.is_planar)
        floats = np.asarray(pixels.widen(table.values, table.form.is_planar)).view(np.float32)
        return _tensor(floats, pixels.size, table.form)

    def _step_by_step(self, value: Any) -> Any:
        for step in self:
            value = step(value)
        return value

    def _table(self, form: _Form) -> _Table | None:
        key: tuple[Hashable, ...] = form, sys.modules["torch"].get_default_dtype()
        for step in self:
            settings = [_plain(getattr(step, name)) for name in _SETTINGS[type(step).__name__]]
            if None in settings:
                return None
            key += type(step), *settings
        if key not in _tables:
            if len(_tables) >= _MAX_TABLES:
                _tables.clear()
            _tables[key] = self._measure(form)
        return _tables.get(key)

    def _measure(self, form: _Form) -> _Table | None:
        levels = np.arange(256, dtype=np.uint8)
        data = np.tile(levels, form.bands) if form.is_planar else levels.repeat(form.bands)
        size = 128, 2
        try:
            with scope.pillow_only():
                if form.cls is Image.Image:
                    ramp = Image.frombytes("L" if form.bands == 1 else "RGB", size, data.tobytes())
                else:
                    ramp = _tensor(data, size, form)
                result = self._step_by_step(ramp)
            result_form = _layout(result, sys.modules["torch"].float32)
        except Exception:
            return None
        if not result_form or result.shape != (form.bands, *size[::-1]):
            return None
        return _Table(result_form, result.numpy().reshape(-1).copy())


def _plain(setting: Any) -> Hashable:
    """A setting as a key, or None if it may differ from place to place, as a mean image does."""
    values = setting.tolist() if getattr(setting, "ndim", 2) < 2 else setting
    if isinstance(values, list | tuple):
        return tuple(values) if {float, int}.issuperset(map(type, values)) else None
    return values if isinstance(values, int | float | sys.modules["torch"].dtype) else None


def _form_of(value: Any) -> _Form | None:
    if not isinstance(value, Image.Image):
        return _layout(value, sys.modules["torch"].uint8)
    if value.mode in ("RGB", "L") and deferred.is_plain(value) and min(value.size) > 1:
        return _Form(Image.Image, len(value.mode), False)
    return None


def _layout(value: Any, dtype: object) -> _Form | None:
    """The form of a dense tensor of one or three bands, whose strides leave no doubt."""
    torch = sys.modules["torch"]
    is_known = type(value) is torch.Tensor or (
        type(value).__name__ == "Image" and type(value).__module__.startswith("torchvision.")
    )
    if not is_known or value.dtype != dtype or value.ndim != 3 or not value.is_cpu:
        return None
    if value.layout != torch.strided or value.requires_grad:
        return None
    bands, height, width = value.shape
    if bands in (1, 3) and min(height, width) > 1:
        for is_planar in (True, False):
            if value.stride() == _strides(bands, (width, height), is_planar):
                return _Form(type(value), bands, is_planar)
    return None


def _strides(bands: int, size: Sequence[int], is_planar: bool) -> tuple[int, int, int]:
    return (size[0] * size[1], size[0], 1) if is_planar else (1, bands * size[0], bands)


def _tensor(values: NDArray[Any], size: Sequence[int], form: _Form) -> Any:
    shape, strides = (form.bands, size[1], size[0]), _strides(form.bands, size, form.is_planar)
    tensor = sys.modules["torch"].from_numpy(values).as_strided(shape, strides)
    return tensor if type(tensor) is form.cls else tensor.as_subclass(form.cls)
