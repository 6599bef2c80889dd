"""Potluck's image code under any loader, with a cache of decoded pixels. See docs/vision.md."""

import importlib
from typing import TYPE_CHECKING, Any

from potluck.vision._pipeline import Pipeline

if TYPE_CHECKING:
    from potluck.vision._blur import GaussianBlur
    from potluck.vision._folder import ImageFolder

__all__ = ["GaussianBlur", "ImageFolder", "Pipeline"]

# These derive from torchvision's classes, which take seconds to import.
_MODULES = {"GaussianBlur": "_blur", "ImageFolder": "_folder"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
