"""The vocabulary in which an object is described to the walk."""

import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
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


@dataclass
class HeldFile:
    """Marks the object being described as one that reads a file as it is used."""

    path: str
    is_mapped: bool
    holder: object = None


@dataclass(eq=False)
class Versioned:
    """A function or a dataset whose code `version` stands for, so that only its data counts."""

    version: object
    subject: object


@dataclass
class Trace:
    """What a walk has looked at, from which a quicker look at the same things can be made."""

    values: list[Any] = field(default_factory=list)
    lookups: list[tuple[Any, Any]] = field(default_factory=list)
    """Each dict or object of which only one entry or attribute was read, with that key or name."""
    frozen_tables: set[int] = field(default_factory=set)
    """The ids of the tables whose rows cannot change in place."""
    files: list[HeldFile] = field(default_factory=list)
    strings: list[str] = field(default_factory=list)
    """Those in the user's code."""
    generators: list[Any] = field(default_factory=list)
    has_source_file: bool = False
    """Whether a module that is not imported yet counts by its source."""
    has_hidden_memory: bool = False
    """Whether some object has state that was passed over, in which it may keep what it reads."""

    def data(self) -> list[Any]:
        """The texts, containers and arrays. Other objects are here only by the parts that count."""
        return [*self.strings, *filter(_is_data, self.values)]


def _is_data(value: object) -> bool:
    kind = type(value)
    is_array = str(kind.__module__).startswith(("numpy", "pandas")) and hasattr(value, "shape")
    return is_array or issubclass(kind, str | bytes | PurePath | list | tuple | dict | set)


UNREADABLE = Opaque("whose state cannot be read")
SHARED = Opaque("whose state other processes can change")

# A label and a value. The label is a step in the attribute path of a warning, and is hashed too.
Parts = Iterator[tuple[str, Any] | Opaque | LocalPath | HeldFile]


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
    trace: Trace
    skips_code: bool
    """Whether a version stands for all code, and for the releases of libraries."""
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
