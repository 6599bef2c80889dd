"""Follows a read such as `args.sizes["crop"]` to the value that it ends at."""

import builtins
import functools
import inspect
import sys
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from potluck._objects import libraries, origins
from potluck._objects.bytecode import Step
from potluck._objects.classes import class_of, lineage
from potluck._objects.data import key_label
from potluck._support.interception import original_of

_PLAIN_LOOKUPS = [kind.__getattribute__ for kind in (object, type, ModuleType, SimpleNamespace)]
_STANDARD_LIBRARY = sys.stdlib_module_names
MISSING = object()


class Found(NamedTuple):
    path: str
    name: str
    """The last variable, attribute or key in the path."""
    value: Any
    rest: tuple[Step, ...]
    """The steps that could not be followed."""


def narrow(start: Found, lookups: list[tuple[Any, Any]]) -> Found:
    """Follow the steps for as long as each is a plain lookup, which can see nothing else.

    Each lookup is added to `lookups`.
    """
    path, name, value, rest = start
    while rest:
        kind, key = rest[0]
        if kind == ".":
            found = _stored_attribute(value, key)
        else:
            found = dict.get(value, key, MISSING) if class_of(value) is dict else MISSING
        if found is MISSING:
            break
        lookups.append((value, key))
        path += f".{key}" if kind == "." else key_label(key)
        name, value, rest = str(key), found, rest[1:]
    return Found(path, name, value, rest)


def is_library_module(value: Any) -> bool:
    return issubclass(type(value), ModuleType) and origins.is_library_namespace(vars(value))


def library_setting(start: Found, lookups: list[tuple[Any, Any]]) -> Found | None:
    """What the steps find in a library's module, if the library's version does not decide it."""
    path, name, value, rest = start
    module = value
    while rest and rest[0][0] == "." and is_library_module(value):
        module, name = value, rest[0][1]
        lookups.append((module, name))
        path, value, rest = f"{path}.{name}", vars(module).get(name, MISSING), rest[1:]
    if is_setting(module, name, value):
        return narrow(Found(path, name, value, rest), lookups)
    return None


def is_setting(module: ModuleType, name: str, value: object) -> bool:
    """Whether an entry of a library's module is data, or code that the user has put there."""
    cls = type(value := original_of(value))
    if value is MISSING or issubclass(cls, ModuleType) or name.startswith("__"):
        return False
    if not callable(value) or "absl.FlagValues" in lineage(cls):
        # The standard library's data describes the process, as `sys.stdout` does.
        return module is builtins or module.__name__.partition(".")[0] not in _STANDARD_LIBRARY
    if module is builtins and name == "print":
        # Distributed scripts replace `print` in each rank.
        return False
    if isinstance(value, FunctionType):
        return origins.is_users_function(value)
    return cls is functools.partial or origins.is_users_class(
        value if isinstance(value, type) else cls
    )


def _stored_attribute(owner: object, name: str) -> object:
    cls = class_of(owner)
    if is_library_module(owner) or inspect.getattr_static(cls, "__potluck_fingerprint__", None):
        return MISSING
    if inspect.getattr_static(cls, "__getattribute__") not in _PLAIN_LOOKUPS:
        return MISSING
    found = inspect.getattr_static(owner, name, MISSING)
    if found is MISSING and "wandb.Config" in lineage(cls):
        return libraries.wrapped_entries(owner).get(name, MISSING)
    on_class = issubclass(cls, type) or any(name in vars(base) for base in cls.__mro__)
    # A method or a property is handed the whole owner.
    return MISSING if on_class and hasattr(type(found), "__get__") else found
