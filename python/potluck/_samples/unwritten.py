"""An image's tensor whose floats are worked out only as they are written into a block.

That saves writing and reading each tensor once, and the Python of one sample does not find the
CPU's cache full of the pixels of the last. The cache stores such a tensor as its bytes, which take
a quarter of the room.

No code of the user's may get one. So only a dataset that is known to return what its transform
returns, without looking at it, makes them: torchvision's `ImageFolder` and Potluck's.
"""

import inspect
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck._native import Pixels
from potluck._samples import pickling

_FOLDER_MODULES = ("torchvision.datasets.folder", "potluck.vision._folder")


class Unwritten:
    """Stands for a contiguous tensor. `table` has the float of each byte, band after band."""

    def __init__(self, pixels: Pixels, table: NDArray[np.float32]) -> None:
        self.pixels, self._table = pixels, table
        self.shape = pixels.bands, *pixels.size[::-1]

    def write(self, into: NDArray[np.uint8], column_bytes: int) -> None:
        """`into` is its row of a column of that size."""
        self.pixels.widen_into(self._table, into, column_bytes)

    def tensor(self) -> Any:
        floats = np.asarray(self.pixels.widen(self._table, True))
        return pickling.tensor_over(floats, pickling.tensor_dtype("float32"), self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        planes = bytearray().join(band.tobytes() for band in self.pixels.split())
        return _from_planes, (np.frombuffer(planes, np.uint8), self.pixels.size, self._table)


def _from_planes(
    planes: NDArray[np.uint8], size: tuple[int, int], table: NDArray[np.float32]
) -> Unwritten:
    """Entries of the cache name this function, so its arguments must keep their meaning."""
    return Unwritten(Pixels.over(planes, size, True), table)


def image_of(sample: Any) -> Unwritten | None:
    is_pair = type(sample) is tuple and len(sample) == 2
    return sample[0] if is_pair and type(sample[0]) is Unwritten else None


def written(sample: Any) -> Any:
    """The sample with a real tensor."""
    return (image.tensor(), sample[1]) if (image := image_of(sample)) else sample


class _Thread(threading.local):
    dataset: object = None
    """The dataset whose caller takes an `Unwritten`."""
    transform: object = None
    """That dataset's transform, if its result may be one."""


thread = _Thread()


class Accepted:
    """In the `with` block, this dataset's samples may have an `Unwritten` for their image."""

    def __init__(self, dataset: Any) -> None:
        method = inspect.getattr_static(type(dataset), "__getitem__", None)
        is_folder = getattr(method, "__globals__", {}).get("__name__") in _FOLDER_MODULES
        self._state = dataset, getattr(dataset, "transform", None) if is_folder else None

    def __enter__(self) -> None:
        self._before = thread.dataset, thread.transform
        thread.dataset, thread.transform = self._state

    def __exit__(self, *_: object) -> None:
        thread.dataset, thread.transform = self._before
