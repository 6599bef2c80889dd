"""The vocabulary in which an object is described to the walk."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class Opaque:
    """Marks the object being described as one that processes cannot compare."""

    cause: str


@dataclass
class Uncounted:
    """A value that is searched for generators and left out of the digest."""

    value: object


@dataclass
class LocalPath:
    """Marks the object being described as one that depends on the working directory."""


UNREADABLE = Opaque("whose state cannot be read")
SHARED = Opaque("whose state other processes can change")

# A label and a value. The label is a step in the attribute path of a warning, and is hashed too.
Parts = Iterator[tuple[str, Any] | Opaque | LocalPath]


def type_name(cls: type) -> str:
    module = getattr(cls, "__module__", "builtins")
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"


def loaded(module: str, name: str) -> Any:
    """`module.name` if that module is imported. Nothing is ever imported for a fingerprint."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)
