"""Reads the call stack."""

import sys
from collections.abc import Iterator
from types import FrameType

_ITERATOR_MODULES = ("torch.utils.data.dataloader", "potluck._loader.batches")


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame, its caller, and so on outwards."""
    while frame:
        yield frame
        frame = frame.f_back


def outer_frames() -> Iterator[FrameType]:
    """The frames of the stack that are not this package's, innermost first."""
    frames = frames_from(sys._getframe(1))
    return (frame for frame in frames if not module_of(frame).startswith("potluck._frameworks"))


def caller_of(loader: object) -> FrameType:
    """The frame that called the loader's method, past the overrides that call `super()`."""
    frame = next(outer_frames())
    method = frame.f_code.co_name
    while frame.f_back and frame.f_code.co_name == method and frame.f_locals.get("self") is loader:
        frame = frame.f_back
    return frame


def reading_iterator() -> object:
    """The iterator of torch's loader or of Potluck's whose `next()` is running, if there is one."""
    # The cache may ask this for each sample, and a plain loop is quicker than `frames_from`.
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_name == "__next__" and module_of(frame) in _ITERATOR_MODULES:
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None
