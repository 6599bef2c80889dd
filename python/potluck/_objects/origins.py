"""Tells installed libraries, which count by name and version, from the user's own code."""

import functools
import importlib.metadata
import os
import sys
import sysconfig
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from potluck._native import digest_bytes
from potluck._objects.installations import installation_of
from potluck._support.interception import original_of

_STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib")) + os.sep
# Potluck counts as a library even when it runs from a checkout.
_POTLUCK = os.path.dirname(os.path.dirname(os.path.realpath(__file__))) + os.sep
_PYTHON = sys.implementation.cache_tag


def is_library(module_name: object) -> bool:
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    if module is None:
        # Extension modules often name their types after a module that does not exist.
        parent = module_name.rpartition(".")[0] if isinstance(module_name, str) else ""
        return bool(parent) and is_library(parent)
    return is_library_namespace(vars(module))


def is_library_namespace(namespace: Mapping[str, Any]) -> bool:
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if name in ("__main__", "__mp_main__"):
        return False
    if isinstance(file, str) and os.path.isabs(file):
        return is_installed(file)
    if "." in name:
        return is_library(name.rpartition(".")[0])
    folders = list(namespace.get("__path__", ()))
    return name in sys.stdlib_module_names or (bool(folders) and all(map(is_installed, folders)))


@functools.cache
def is_installed(file: str) -> bool:
    return _is_in_library_folder(file) or installation_of(file) is not None


def _is_in_library_folder(file: str) -> bool:
    if {"site-packages", "dist-packages"}.intersection(file.split(os.sep)):
        return True
    return os.path.realpath(file).startswith((_STANDARD_LIBRARY, _POTLUCK))


def is_users_function(function: FunctionType) -> bool:
    """Whether the user wrote it. A library's generated code belongs to no module at all."""
    namespace = function.__globals__
    return namespace.get("__name__") in sys.modules and not is_library_namespace(namespace)


def is_users_class(cls: type) -> bool:
    return cls.__module__ in sys.modules and not is_library(cls.__module__)


def has_library_name(value: Any) -> bool:
    """Whether a library defines this very class or function under the name that it bears."""
    module = getattr(value, "__module__", None)
    if not is_library(module):
        return False
    found: Any = sys.modules.get(str(module))
    for step in value.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    return original_of(found) is value or getattr(found, "__func__", None) is value


@functools.cache
def release(module_name: str) -> tuple[object, ...]:
    """A library module's name and version, and its source, in case that was patched."""
    package = module_name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return module_name, _PYTHON
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    return module_name, _version(package), library_source(file)


def library_source(file: object) -> bytes | None:
    """The digest of a library's file. Outside `site-packages`, that of its whole package."""
    is_elsewhere = isinstance(file, str) and not _is_in_library_folder(file)
    return (is_elsewhere and installation_of(str(file))) or source_digest(file)


def source_digest(file: object) -> bytes | None:
    if not (isinstance(file, str) and file.endswith(".py") and os.path.isfile(file)):
        return None
    with open(file, "rb") as source:
        return digest_bytes(source.read())


@functools.cache
def _version(package: str) -> str | None:
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    if isinstance(version, str):
        return str(version)
    return installed_version(package)


@functools.cache
def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return None
