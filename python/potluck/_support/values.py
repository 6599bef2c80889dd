"""Checks the values that both the loader and `potluck run` take. It needs no torch."""

import contextlib
import numbers
import re
from typing import Any

from potluck import _native
from potluck.errors import InvalidArgument

_MAX_NAME = 1024
_MAX_WINDOW = 1 << 45


def text(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str) or not 0 < len(value.strip()) <= _MAX_NAME:
        raise InvalidArgument(
            f"{name} must be a text of 1 to {_MAX_NAME} characters, not {value!r:.80}"
        )
    return value.strip().encode(errors="backslashreplace").decode()


def window(name: str, value: Any) -> int:
    size = value
    # "1,5 GiB" is 1.5 to some and 15 to others.
    if isinstance(value, str) and re.fullmatch(r"\s*[\d.]+\s*[a-zA-Z]*\s*", value):
        with contextlib.suppress(InvalidArgument):
            size = _native.parse_size(value)
    elif isinstance(value, float) and value.is_integer():
        size = int(value)
    is_whole = isinstance(size, numbers.Integral) and not isinstance(size, bool)
    if not (is_whole and 1 <= size <= _MAX_WINDOW):
        raise InvalidArgument(
            f"{name} must be a positive number of bytes, or a size such as '1GiB', "
            f"not {value!r:.80}"
        )
    return int(size)
