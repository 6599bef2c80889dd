"""The steps of torchvision and timm that can run natively.

Each function adds its step to a draft and returns True. If it cannot give the step's own result, it
returns False before it has drawn a random number, and the step runs as it is. Random parameters
come from the step's own methods, or from the very calls that it makes.
"""

import functools
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from potluck.vision._draft import Draft

_MODULES = {
    "torchvision.transforms.transforms": "v1",
    "torchvision.transforms.v2": "v2",
    "timm.data.transforms": "timm",
}
# Pillow's numbers for the filters, which older code passes.
_FILTERS: dict[object, str] = {2: "bilinear", 3: "bicubic"}


@functools.cache
def _family(kind: type) -> str | None:
    """A subclass of the user's has a module of its own, and so belongs to none."""
    module = kind.__module__
    return _MODULES.get(module) or _MODULES.get(module.rpartition(".")[0])


def _is_stock(step: Any) -> bool:
    """Whether calling the step runs its library's code and nothing else."""
    own = getattr(step, "__dict__", {})
    is_changed = own.get("_forward_hooks") or own.get("_forward_pre_hooks") or "forward" in own
    return bool(_family(step.__class__)) and not is_changed


def flattened(transform: Any) -> Iterator[Any]:
    if type(transform).__name__ == "Compose" and _is_stock(transform):
        for step in transform.transforms:
            yield from flattened(step)
    elif transform is not None:
        yield transform


def add(step: Any, draft: Draft) -> bool:
    handler = _HANDLERS.get(type(step).__name__)
    # Whether a subclass of tensor survives the older steps is their own affair.
    is_typed = draft.tensor_class is None or _family(step.__class__) == "v2"
    return bool(handler and _is_stock(step) and is_typed and handler(step, draft))


def _pair(size: Any) -> tuple[int, int] | None:
    """A height and a width."""
    sides = list(size) if isinstance(size, Sequence) else [size]
    is_plain = len(sides) in (1, 2) and all(type(side) is int and side > 0 for side in sides)
    return (sides[0], sides[-1]) if is_plain else None


def _filter(step: Any, interpolation: Any, draft: Draft) -> str | None:
    name = _FILTERS.get(interpolation) or getattr(interpolation, "value", interpolation)
    if draft.form == "pillow":
        return name if name in ("bilinear", "bicubic") else None
    # On a tensor, only this one is Pillow's filter to within rounding.
    return name if name == "bilinear" and getattr(step, "antialias", None) is True else None


@functools.lru_cache(maxsize=1024)
def _stand_in(width: int, height: int) -> Any:
    """All that a step asks of an image when it draws is its size."""
    return sys.modules["torch"].empty((), device="cpu").expand(3, height, width)


def _draw_box(step: Any, draft: Draft, *settings: Any) -> tuple[int, int, int, int]:
    image = _stand_in(draft.width, draft.height)
    if _family(step.__class__) != "v2":
        top, left, height, width = step.get_params(image, *settings)
        return left, top, width, height
    # The method has had a public name since torchvision 0.21.
    drawn = (getattr(step, "make_params", None) or step._get_params)([image])
    return drawn["left"], drawn["top"], drawn["width"], drawn["height"]


def _random_resized_crop(step: Any, draft: Draft) -> bool:
    choices = step.interpolation
    is_chosen = isinstance(choices, tuple | list)
    filters = [_filter(step, each, draft) for each in (choices if is_chosen else [choices])]
    is_pair = isinstance(step.size, Sequence) and len(step.size) == 2
    if not (size := _pair(step.size)) or not is_pair or not all(filters):
        return False
    left, top, width, height = _draw_box(step, draft, step.scale, step.ratio)
    name = random.choice(filters) if is_chosen else filters[0]
    # On a tiny image a step may draw an empty box, which Pillow resizes to black.
    if width and height:
        draft.crop(left, top, width, height)
        draft.resize(size[1], size[0], name == "bicubic")
    else:
        draft.blacken(size[1], size[0])
    return True


def _resize(step: Any, draft: Draft) -> bool:
    size, name, most = _pair(step.size), _filter(step, step.interpolation, draft), step.max_size
    if not size or not name:
        return False
    height, width = size
    if not isinstance(step.size, Sequence) or len(step.size) == 1:
        short, long = sorted((draft.width, draft.height))
        short, long = width, int(width * long / short)
        if most is not None and long > most:
            short, long = int(most * short / long), most
        if not short or (most is not None and most <= width):
            return False
        width, height = (short, long) if draft.width <= draft.height else (long, short)
    elif most is not None:
        return False
    draft.resize(width, height, name == "bicubic")
    return True


def _fitting(step: Any, draft: Draft) -> tuple[int, int] | None:
    size = _pair(step.size)
    return size if size and size[0] <= draft.height and size[1] <= draft.width else None


def _center_crop(step: Any, draft: Draft) -> bool:
    if not (size := _fitting(step, draft)):
        return False
    height, width = size
    draft.crop(round((draft.width - width) / 2), round((draft.height - height) / 2), width, height)
    return True


def _random_crop(step: Any, draft: Draft) -> bool:
    if step.padding is not None or not _fitting(step, draft):
        return False
    draft.crop(*_draw_box(step, draft, step.size))
    return True


def _flip(is_horizontal: bool, step: Any, draft: Draft) -> bool:
    if sys.modules["torch"].rand(1) < step.p:
        draft.flip(is_horizontal)
    return True


def _to_floats(step: Any, draft: Draft) -> bool:
    torch = sys.modules["torch"]
    if draft.form != "pillow" or torch.get_default_dtype() != torch.float32:
        return False
    draft.form = "floats"
    return True


def _to_bytes(step: Any, draft: Draft) -> bool:
    if draft.form != "pillow":
        return False
    draft.form = "bytes"
    return True


def _to_image(step: Any, draft: Draft) -> bool:
    draft.form = "bytes" if draft.form == "pillow" else draft.form
    draft.tensor_class = sys.modules["torchvision.tv_tensors"].Image
    return True


def _to_pure_tensor(step: Any, draft: Draft) -> bool:
    draft.tensor_class = None
    return True


def _to_dtype(step: Any, draft: Draft) -> bool:
    torch = sys.modules["torch"]
    if draft.form == "bytes" and step.dtype is torch.float32 and getattr(step, "scale", True):
        draft.form = "floats"
        return True
    return draft.form == "bytes" and step.dtype is torch.uint8


def _channels(values: Any) -> list[float]:
    values = values.tolist() if hasattr(values, "tolist") else values
    listed = list(values) if isinstance(values, Sequence) else [values]
    is_plain = len(listed) in (1, 3) and all(isinstance(value, int | float) for value in listed)
    return listed * (3 // len(listed)) if is_plain else []


def _normalize(step: Any, draft: Draft) -> bool:
    mean, std = _channels(step.mean), _channels(step.std)
    if draft.form != "floats" or not (mean and std and all(std)):
        return False
    draft.normalize(mean, std)
    return True


_HANDLERS: dict[str, Callable[[Any, Draft], bool]] = {
    "CenterCrop": _center_crop,
    "ConvertImageDtype": _to_dtype,
    "MaybePILToTensor": _to_bytes,
    "MaybeToTensor": _to_floats,
    "Normalize": _normalize,
    "PILToTensor": _to_bytes,
    "RandomCrop": _random_crop,
    "RandomHorizontalFlip": functools.partial(_flip, True),
    "RandomResizedCrop": _random_resized_crop,
    "RandomResizedCropAndInterpolation": _random_resized_crop,
    "RandomVerticalFlip": functools.partial(_flip, False),
    "Resize": _resize,
    "ToDtype": _to_dtype,
    "ToImage": _to_image,
    "ToPureTensor": _to_pure_tensor,
    "ToTensor": _to_floats,
}
