"""What a cached function is called."""

import functools
import os
import sys
from typing import Any


def short_name(subject: Any) -> str:
    return str(_named(subject).__qualname__).rpartition("<locals>.")[2]


def full_name(subject: Any) -> str:
    """The same in every process, and different for two scripts that both define `load`."""
    named = _named(subject)
    module = str(getattr(named, "__module__", None))
    if module in ("__main__", "__mp_main__"):
        module = os.path.realpath(getattr(sys.modules.get(module), "__file__", None) or ".")
    return f"{module}:{named.__qualname__}"


def _named(subject: Any) -> Any:
    while isinstance(subject, functools.partial):
        subject = subject.func
    has_name = callable(subject) and isinstance(getattr(subject, "__qualname__", None), str)
    return subject if has_name else type(subject)
