"""torchvision's `ImageFolder`, on the native path."""

import os
from collections.abc import Callable
from typing import Any

from torchvision import datasets
from torchvision.datasets.folder import default_loader, pil_loader

import potluck
from potluck._images import Native
from potluck.vision._pipeline import checked_limit, described, open_rgb


class ImageFolder(datasets.ImageFolder):  # type: ignore[misc]
    """It takes torchvision's arguments, and `cache` as `Pipeline` does. `print` shows the steps."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        loader: Callable[[str], Any] = default_loader,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        cache: bool | int | str = False,
    ) -> None:
        self._cache = checked_limit(cache)
        if loader not in (default_loader, pil_loader) and self._cache:
            loader = potluck.cache(loader, limit=None if cache is True else cache)
        # torchvision has this argument only from 0.18 on.
        newer = {"allow_empty": True} if allow_empty else {}
        super().__init__(root, transform, target_transform, loader, is_valid_file, **newer)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, target = self.samples[index]
        is_stock = self.loader is default_loader or self.loader is pil_loader
        with Native(self._cache if is_stock else False):
            sample = open_rgb(path) if is_stock else self.loader(path)
            if self.transform is not None:
                sample = self.transform(sample)
        return sample, target if self.target_transform is None else self.target_transform(target)

    def extra_repr(self) -> str:
        return "\n".join(described(self.transform))
