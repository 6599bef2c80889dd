"""torchvision's image recipes, with the usual steps in native code. See docs/vision.md."""

from typing import TYPE_CHECKING, Any

from potluck.vision._pipeline import Pipeline

if TYPE_CHECKING:
    from potluck.vision._folder import ImageFolder

__all__ = ["ImageFolder", "Pipeline"]


def __getattr__(name: str) -> Any:
    # It derives from torchvision's class, which takes seconds to import.
    if name == "ImageFolder":
        from potluck.vision._folder import ImageFolder

        return ImageFolder
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
