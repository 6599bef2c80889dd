"""Tells which framework is calling. They offer a loader no hook, so the stack has to say."""

import sys
from types import FrameType
from typing import Any

from potluck.errors import InvalidArgument

SKIPPING_ADVICE = (
    "Skipping a number of batches does not resume a shared pass. accelerator.load_state() "
    "restores the position, and for the Hugging Face Trainer use potluck.transformers.Trainer"
)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


_ITERATOR_MODULES = ("torch.utils.data.dataloader", "potluck._loader.batches")


def caller_of(loader: object) -> FrameType:
    """The nearest frame outside the loader's methods, those of subclasses included."""
    frame = sys._getframe(1)
    method = frame.f_code.co_name
    while frame.f_back and frame.f_code.co_name == method and frame.f_locals.get("self") is loader:
        frame = frame.f_back
    return frame


class NotForCopying:
    """An attribute that Accelerate reads only to build a stock loader in this one's place."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: object, owner: type | None = None) -> Any:
        if loader is None:
            return self
        if module_of(sys._getframe(1)) == "accelerate.data_loader":
            raise InvalidArgument(
                "Accelerate is about to replace this Potluck loader with a stock one, in its "
                "function prepare_data_loader or skip_first_batches. Call the Accelerator's "
                f"methods prepare and skip_first_batches instead. {SKIPPING_ADVICE}"
            )
        return vars(loader)[self._name]

    def __set__(self, loader: object, value: Any) -> None:
        vars(loader)[self._name] = value


def reading_iterator() -> object:
    """The iterator of torch's loader or of Potluck's whose `next()` this is called in, if any."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_name == "__next__" and module_of(frame) in _ITERATOR_MODULES:
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None
