"""An image's tensor whose floats are worked out only as they are written into a block.

That saves writing and reading each tensor once, and the Python of one sample does not find the
CPU's cache full of the pixels of the last. The cache stores such a tensor as its bytes, which take
a quarter of the room.

No code of the user's may get one. So only a dataset that is known to return what its transform
returns, without looking at it, makes them: torchvision's `ImageFolder` and Potluck's.
"""

import pickle
import threading
from collections.abc import Callable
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
        self._planes: NDArray[np.uint8] | None = None

    def work_out(self) -> NDArray[np.uint8]:
        """Computes the bytes, and keeps nothing else. The next image then works in the same memory,
        which is still in the CPU's cache."""
        if self._planes is None:
            self._planes = self.pixels.planar_bytes()
            self.pixels = Pixels.over(self._planes, self.pixels.size, True)
        return self._planes

    def write(self, into: NDArray[np.uint8], column_bytes: int) -> None:
        """`into` is its row of a column of that size. Nothing may use the tensor afterwards."""
        self.pixels.widen_into(self._table, into, column_bytes)
        # The next row then gets this memory while it is still in the CPU's cache.
        del self.pixels, self._planes

    def tensor(self) -> Any:
        floats = np.asarray(self.pixels.widen(self._table, True))
        return pickling.tensor_over(floats, pickling.tensor_dtype("float32"), self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        planes, table = map(pickle.PickleBuffer, (self.work_out(), self._table))  # type: ignore[arg-type]
        return _from_planes, (planes, self.pixels.size, table)


def _from_planes(planes: Any, size: tuple[int, int], table: Any) -> Unwritten:
    """Entries of the cache name this function, so its arguments must keep their meaning."""
    pixels = Pixels.over(np.frombuffer(planes, np.uint8), size, True)
    return Unwritten(pixels, np.frombuffer(table, np.float32))


def image_of(sample: Any) -> Unwritten | None:
    is_pair = type(sample) is tuple and len(sample) == 2
    return sample[0] if is_pair and type(sample[0]) is Unwritten else None


def written(sample: Any) -> Any:
    """The sample with a real tensor."""
    return (image.tensor(), sample[1]) if (image := image_of(sample)) else sample


class _Thread(threading.local):
    accepted: "Accepted | None" = None
    transform: object = None
    """The transform of the dataset in `accepted`, if its result may be an `Unwritten`."""


thread = _Thread()


class Accepted:
    """In the `with` block, this dataset's samples may have an `Unwritten` for their image. The
    block runs no other code of the user's, and nothing uses the samples before it ends."""

    def __init__(self, dataset: Any, *, seeds_each_row: bool = False) -> None:
        """`seeds_each_row` says that the loader may change the generators between two rows."""
        self.dataset, self.seeds_each_row, self._transform = dataset, seeds_each_row, None
        self._at_end: list[Callable[[], object]] = []
        for cls in type(dataset).__mro__:
            if method := vars(cls).get("__getitem__"):
                if getattr(method, "__globals__", {}).get("__name__") in _FOLDER_MODULES:
                    self._transform = getattr(dataset, "transform", None)
                break

    def call_at_end(self, finish: Callable[[], object]) -> None:
        """It is called once, however often it is given before then."""
        if finish not in self._at_end:
            self._at_end.append(finish)

    def __enter__(self) -> "Accepted":
        self._before = thread.accepted, thread.transform
        thread.accepted, thread.transform = self, self._transform
        return self

    def __exit__(self, *_: object) -> None:
        thread.accepted, thread.transform = self._before
        while self._at_end:
            self._at_end.pop(0)()
