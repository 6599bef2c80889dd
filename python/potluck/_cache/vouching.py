"""What names a function, and what still counts of it when `version=` stands for its code."""

import functools
import os
import sys
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

from potluck._loaded import is_instance

_MAX_DEPTH = 8
# A longer container is data, and is not searched for functions.
_MAX_LENGTH = 256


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


def data_of(subject: Any) -> Any:
    """What tells two vouched functions of one name apart, such as two splits of a dataset."""
    if isinstance(subject, tuple):
        return [data_of(part) for part in subject]
    if isinstance(subject, functools.partial):
        return data_of(subject.func), _without_code([subject.args, subject.keywords])
    if isinstance(subject, MethodType):
        return data_of(subject.__self__)
    if isinstance(subject, FunctionType):
        cells = [_cell_value(cell) for cell in subject.__closure__ or ()]
        code = subject.__code__
        constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
        # A lambda has only its code for a name.
        name = (code.co_code, code.co_names, constants) if code.co_name == "<lambda>" else None
        return name, [value for value in cells if isinstance(value, str | int | float | PurePath)]
    if is_instance(subject, "torch.nn", "Module"):
        return type(subject).__qualname__
    if isinstance(subject, type):
        return subject.__qualname__
    if type(subject).__dictoffset__ and not hasattr(type(subject), "__potluck_fingerprint__"):
        content = subject.copy() if isinstance(subject, list | dict) else None
        return (
            type(subject).__qualname__,
            content,
            _without_code(dict(sorted(vars(subject).items()))),
        )
    return subject


def _cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _without_code(value: Any, depth: int = 0) -> Any:
    """The version stands for functions, transforms and models, so only their names count."""
    if callable(value):
        return short_name(value)
    if depth < _MAX_DEPTH and type(value) is dict and len(value) < _MAX_LENGTH:
        return {key: _without_code(item, depth + 1) for key, item in value.items()}
    if depth < _MAX_DEPTH and type(value) in (list, tuple) and len(value) < _MAX_LENGTH:
        return [_without_code(item, depth + 1) for item in value]
    return value
