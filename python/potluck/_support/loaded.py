"""Asks about the classes of libraries that Potluck does not import itself."""

import sys
from typing import Any


def is_instance(value: object, module: str, name: str) -> bool:
    """Nothing is of a class whose module has not been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def loaded(module: str, name: str) -> Any:
    """`module.name` if that module has been imported, and otherwise None."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)
