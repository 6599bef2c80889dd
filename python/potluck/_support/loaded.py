"""Asks about the classes of libraries that Potluck does not import itself."""

import sys


def is_instance(value: object, module: str, name: str) -> bool:
    """Nothing is of a class whose module has not been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
