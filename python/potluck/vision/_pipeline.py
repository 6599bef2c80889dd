"""Runs a transform on an image: natively where it can, and step by step where it cannot."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from potluck._seeding import Seeder
from potluck.errors import InvalidArgument
from potluck.vision import _steps
from potluck.vision._decode import Decoder, Source
from potluck.vision._draft import Draft

# `repr` says which steps run natively on an image of this size, which any usual crop fits.
_EXAMPLE_SIDE = 4096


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
        self._decode = Decoder(cache)

    def __call__(self, source: Source | bytearray | memoryview | Image.Image) -> Any:
        """`source` is a path, the bytes of an image file, or an image that is open already."""
        if isinstance(source, Image.Image):
            return apply(self.transform, source.convert("RGB"))
        if isinstance(source, bytearray | memoryview):
            source = bytes(source)
        if not isinstance(source, str | bytes | os.PathLike):
            raise InvalidArgument(
                f"a Pipeline takes a path or bytes, not a {type(source).__name__}"
            )
        return apply(self.transform, Draft(self._decode(source)))

    def __repr__(self) -> str:
        return "\n    ".join(["Pipeline:", "Pillow  decode", *described(self.transform)])


def apply(transform: Any, value: Any) -> Any:
    # The steps are read anew for each image, because scripts change them between epochs.
    for step in _steps.flattened(transform):
        draft = Draft(value) if isinstance(value, Image.Image) and value.mode == "RGB" else value
        if isinstance(draft, Draft) and draft.width and draft.height and _steps.add(step, draft):
            value = draft
        else:
            value = step(value.finish() if isinstance(value, Draft) else value)
    return value.finish() if isinstance(value, Draft) else value


def described(transform: Any) -> list[str]:
    """A line for each step. An unknown one is not run, and is taken to keep the image's form."""
    lines = []
    draft: Draft | None = Draft(np.zeros((_EXAMPLE_SIDE, _EXAMPLE_SIDE, 3), np.uint8))
    with Seeder().preserved():
        for step in _steps.flattened(transform):
            is_native = draft is not None and _steps.add(step, draft)
            draft = draft if is_native or (draft and draft.form == "pillow") else None
            lines.append(f"{'native' if is_native else 'as is '}  {' '.join(repr(step).split())}")
    return lines
