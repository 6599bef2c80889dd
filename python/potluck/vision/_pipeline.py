"""Opens an image and applies a transform, with the native code on."""

import io
import os
from collections.abc import Callable, Iterator
from typing import Any

import PIL
from PIL import Image

from potluck._images import Native, checks, scope, stored, tensors
from potluck.errors import InvalidArgument

Source = str | os.PathLike[str] | bytes
# torchvision does these in torch even for a Pillow image.
_STEPS_IN_TORCH = ("ElasticTransform", "GaussianBlur")
_STEPS_TO_BYTES = ("MaybePILToTensor", "PILToTensor", "ToImage", "ToPureTensor")


class Pipeline:
    """Decodes an image and applies a torchvision or timm transform. `print` shows how.

    Args:
        transform: What you would apply to the image as Pillow opens it in RGB.
        cache: True, or a limit such as "50GB", keeps the decoded pixels in `potluck.cache`.
    """

    def __init__(
        self, transform: Callable[[Any], Any] | None, *, cache: bool | int | str = False
    ) -> None:
        if transform is not None and not callable(transform):
            raise InvalidArgument(
                f"transform must be callable, such as a Compose, not {transform!r:.80}"
            )
        self.transform = transform
        self._cache = checked_limit(cache)

    def __call__(self, source: Source | bytearray | memoryview | Image.Image) -> Any:
        """`source` is a path, the bytes of an image file, or an image that is open already."""
        if isinstance(source, bytearray | memoryview):
            source = bytes(source)
        if not isinstance(source, str | bytes | os.PathLike | Image.Image):
            raise InvalidArgument(
                f"a Pipeline takes a path or bytes, not a {type(source).__name__}"
            )
        with Native(self._cache):
            image = source.convert("RGB") if isinstance(source, Image.Image) else open_rgb(source)
            return image if self.transform is None else self.transform(image)

    def __repr__(self) -> str:
        return "\n    ".join(["Pipeline:", "native  decode", *described(self.transform)])


def checked_limit(cache: object) -> scope.Limit:
    if cache is None or cache is False:
        return False
    if not isinstance(cache, bool | int | float | str):
        raise InvalidArgument(
            f'cache must be True, False or a size such as "50GB", not {cache!r:.80}'
        )
    stored.cached(stored.rgb_pixels, cache)
    return cache


def open_rgb(source: Source) -> Image.Image:
    """What torchvision's loader gives, with the path in any error."""
    given = source if isinstance(source, bytes) else os.fsdecode(source)
    try:
        if scope.thread.cache and checks.is_native("crop"):
            return stored.in_rgb(scope.thread.cache, given)
        with io.BytesIO(given) if isinstance(given, bytes) else open(given, "rb") as file:
            return Image.open(file).convert("RGB")
    except Exception as error:
        # A file that cannot be opened is named by its own error.
        if isinstance(error, OSError) and error.filename:
            raise
        name = "an image in memory" if isinstance(given, bytes) else repr(given)
        is_kept = isinstance(error, PIL.UnidentifiedImageError | Image.DecompressionBombError)
        raise (type(error) if is_kept else OSError)(f"cannot decode {name}: {error}") from error


def described(transform: Any) -> list[str]:
    """A line for each step. None is run, so a step of the user's is taken to keep the form."""
    lines, is_pillow, has_floats, is_joined = [], True, False, True
    for step in _flattened(transform):
        name, package = type(step).__name__, type(step).__module__.partition(".")[0]
        if tensors.is_pointwise(step):
            is_native, is_pillow = is_joined, False
            has_floats |= name not in _STEPS_TO_BYTES
        else:
            is_stock = package in ("torchvision", "timm") and name not in _STEPS_IN_TORCH
            is_native, is_joined = is_pillow and (is_stock or package == "potluck"), not has_floats
        lines.append(f"{'native' if is_native else 'as is '}  {' '.join(repr(step).split())}")
    return lines


def _flattened(transform: Any) -> Iterator[Any]:
    if type(transform).__name__ == "Compose" and tensors.is_stock(transform.__class__):
        for step in transform.transforms:
            yield from _flattened(step)
    elif transform is not None:
        yield transform
