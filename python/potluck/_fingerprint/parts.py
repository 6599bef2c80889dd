"""The vocabulary in which an object is described to the walk."""

import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import numpy as np


@dataclass
class Opaque:
    """Marks the object being described as one that processes cannot compare."""

    cause: str


@dataclass
class Uncounted:
    """A value that is searched for generators and left out of the digest."""

    value: object


@dataclass
class HeldConfig:
    """A config that the user's code reaches through the attribute or variable `holder`."""

    holder: str
    value: object


@dataclass
class LocalPath:
    """Marks the object being described as one that depends on the working directory."""


UNREADABLE = Opaque("whose state cannot be read")
SHARED = Opaque("whose state other processes can change")

# A label and a value. The label is a step in the attribute path of a warning, and is hashed too.
Parts = Iterator[tuple[str, Any] | Opaque | LocalPath]


@dataclass
class Context:
    """What one walk is for, and the user's code that it has reached so far."""

    is_searching: bool
    """Whether the walk only looks for generators, so that its digests are thrown away."""
    reads_tables: bool
    """Whether native code reads long containers. Their digests then depend on which equal rows are
    one object, and on who owns an array's memory. A sample's digest must not."""
    is_audited: bool
    local_extensions: set[str]
    """The extensions of the files in the working directory."""
    code: list[CodeType] = field(default_factory=list)
    functions: list[FunctionType] = field(default_factory=list)
    holds_environment: bool = False
    """Whether the code has `os.environ` or `os.getenv` under another name."""
    imports: dict[tuple[str, str | None], object] = field(default_factory=dict)
    """One object for each import, which lets the walk recognise a circular one."""


def type_name(cls: type) -> str:
    module = getattr(cls, "__module__", "builtins")
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"


def lineage(cls: type) -> list[str]:
    """The package and name of a class and of its bases, most specific first."""
    return [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__]


def key_label(key: object) -> str:
    """A subscript as a user would write it."""
    if type(key) is str:
        return f'["{key}"]'
    return f"[{key}]" if type(key) is int and key.bit_length() < 64 else "[...]"


def loaded(module: str, name: str) -> Any:
    """`module.name` if that module is imported. Nothing is ever imported for a fingerprint."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def is_generator(cls: type) -> bool:
    kinds = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
    # The check goes through `type`, so that no metaclass of the user's has a say.
    return any(
        type.__subclasscheck__(kind, cls) for kind in (*kinds, loaded("torch", "Generator")) if kind
    )
