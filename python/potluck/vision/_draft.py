"""An image with the steps that are still to be done to it. They are all done in one native call."""

import sys
from typing import Any, Literal

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

from potluck import _native
from potluck._messages import ImageJob

Form = Literal["pillow", "bytes", "floats"]
"""What torchvision would have at this point: a Pillow image, or a tensor of either kind."""
_PILLOW = tuple(map(int, PIL.__version__.split(".")[:2]))


def _goes_across_first(width: int, height: int, new_width: int, new_height: int) -> bool:
    """The order of the installed Pillow's two passes."""
    if _PILLOW >= (13, 0):
        return height - new_height <= max(0, 2 * (width - new_width))
    return _PILLOW < (12, 2) or height <= new_height or height <= 100 * width


class Draft:
    def __init__(self, source: Image.Image | NDArray[np.uint8]) -> None:
        self.form: Form = "pillow"
        self.tensor_class: type | None = None
        """The subclass of a tensor, if it has one."""
        self._scale, self._offset = [1 / 255] * 3, [0.0] * 3
        self._start_from(source)

    def _start_from(self, source: Image.Image | NDArray[np.uint8]) -> None:
        self._source = source
        size = source.shape[1::-1] if isinstance(source, np.ndarray) else source.size
        self.width: int = size[0]
        self.height: int = size[1]
        self._crop = self._window = 0, 0, self.width, self.height
        self._size = self.width, self.height
        self._is_bicubic = self._flips_across = self._flips_down = False

    def crop(self, left: int, top: int, width: int, height: int) -> None:
        # The flips are done last, so a crop that follows one is mirrored.
        left = self.width - left - width if self._flips_across else left
        top = self.height - top - height if self._flips_down else top
        self._window = self._window[0] + left, self._window[1] + top, width, height
        self.width, self.height = width, height

    def resize(self, width: int, height: int, is_bicubic: bool) -> None:
        if self._size != self._crop[2:]:
            self._start_from(self._pixels())
        left, top = self._crop[0] + self._window[0], self._crop[1] + self._window[1]
        self._crop, self._window = (left, top, self.width, self.height), (0, 0, width, height)
        self.width, self.height = self._size = width, height
        self._is_bicubic = is_bicubic

    def blacken(self, width: int, height: int) -> None:
        self._start_from(np.zeros((height, width, 3), np.uint8))

    def flip(self, is_horizontal: bool) -> None:
        self._flips_across ^= is_horizontal
        self._flips_down ^= not is_horizontal

    def normalize(self, mean: list[float], std: list[float]) -> None:
        self._scale = [scale / s for scale, s in zip(self._scale, std, strict=True)]
        self._offset = [(at - m) / s for at, m, s in zip(self._offset, mean, std, strict=True)]

    def finish(self) -> Any:
        """What torchvision would have after the steps so far."""
        if self.form == "pillow":
            source = self._source
            is_whole = self._crop == self._window == (0, 0, *self._size)
            is_untouched = is_whole and not (self._flips_across or self._flips_down)
            if is_untouched and isinstance(source, Image.Image) and source.size == self._size:
                return source.copy()
            return Image.fromarray(self._pixels())
        tensor = sys.modules["torch"].from_numpy(self.planes())
        return tensor.as_subclass(self.tensor_class) if self.tensor_class else tensor

    def planes(self) -> NDArray[Any]:
        """The result as an array of channels, rows and columns."""
        affine = (self._scale, self._offset) if self.form == "floats" else None
        data = self._render(True, affine)
        return np.ndarray((3, self.height, self.width), np.float32 if affine else np.uint8, data)

    def _pixels(self) -> NDArray[np.uint8]:
        return self._render(False, None).reshape(self.height, self.width, 3)

    def _render(
        self, is_planar: bool, affine: tuple[list[float], list[float]] | None
    ) -> NDArray[np.uint8]:
        source, crop = self._source, self._crop
        if isinstance(source, Image.Image):
            # Pillow has to copy its pixels to hand them over, so it is asked only for the crop's.
            left, top, width, height = crop
            if (width, height) != source.size:
                source = source.crop((left, top, left + width, top + height))
            source = np.ndarray((height, width, 3), np.uint8, source.tobytes())
            crop = 0, 0, width, height
        flips = self._flips_across, self._flips_down
        passes = self._is_bicubic, _goes_across_first(*crop[2:], *self._size)
        job = ImageJob(crop, self._size, *passes, self._window, flips, is_planar, affine)
        return np.asarray(_native.render_image(source, job))
