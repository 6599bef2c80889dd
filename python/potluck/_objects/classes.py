"""Questions about an object's class that run none of the user's code."""

import contextlib
import struct
import threading
from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any

HEAP_TYPE = 1 << 9
"""The flag of a class that was made at run time, and is not compiled into a library."""
_POINTER_BYTES = struct.calcsize("P")

observing_subclasses: dict[int, type] = {}
"""`_fingerprint/config_watch.py` sees how a config is read by giving it a subclass of its own
class for a while. These are those subclasses, by id."""


class _Thread(threading.local):
    is_traversing = False


thread = _Thread()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """What this thread reads of a config in the block is Potluck's reading, not the user's."""
    before, thread.is_traversing = thread.is_traversing, True
    try:
        yield
    finally:
        thread.is_traversing = before


def class_of(value: object) -> Any:
    """Like `type(value)`, but a config that is being observed gives its real class."""
    kind = type(value)
    return kind.__base__ if id(kind) in observing_subclasses else kind


def type_name(cls: type) -> str:
    module = getattr(cls, "__module__", "builtins")
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"


def lineage(cls: type) -> list[str]:
    """The package and name of a class and of its bases, such as "torch.Tensor", nearest first."""
    return [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__]


def member_of(cls: type, name: str, default: object = None) -> Any:
    """What the class or one of its bases stores under `name`."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), default)


def slots(cls: type) -> list[Any]:
    return [
        member
        for base in cls.__mro__
        if "__slots__" in vars(base) or base.__name__ == "defaultdict"
        for member in vars(base).values()
        if type(member) is MemberDescriptorType
    ]


def has_hidden_state(cls: type) -> bool:
    """Whether instances are larger than their attributes explain, as compiled ones often are."""
    pointers = len(slots(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    explained = object.__basicsize__ + pointers * _POINTER_BYTES
    return bool(cls.__itemsize__) or cls.__basicsize__ > explained
