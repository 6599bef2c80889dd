"""Lets a worker do the pixel work of a batch after all of its Python, straight into its block.

That saves writing and reading each tensor once, and the Python of one sample does not find the
CPU's cache full of the pixels of the last. It is only for a dataset that is known to return what
its transform returns without looking at it, which is torchvision's `ImageFolder` and Potluck's.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from potluck._images.scope import thread

_FOLDER_MODULES = ("torchvision.datasets.folder", "potluck.vision._folder")


@contextlib.contextmanager
def left_unwritten(dataset: Any) -> Iterator[None]:
    """In the `with` block, the dataset's samples may have an `Unwritten` for their image."""
    method = inspect.getattr_static(type(dataset), "__getitem__", None)
    is_stock = getattr(method, "__globals__", {}).get("__name__") in _FOLDER_MODULES
    if is_stock and not hasattr(dataset, "__getitems__"):
        thread.last_transform = getattr(dataset, "transform", None)
    try:
        yield
    finally:
        thread.last_transform = None
