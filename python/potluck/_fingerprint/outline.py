"""The short texts by which two jobs can tell where their datasets differ.

`outline.rs` in potluck-core describes their form. An outline leaves the process, so it shows no
value that may be a secret.
"""

import os
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import PosixPath
from typing import Any

import numpy as np

from potluck import _native
from potluck._objects.data import key_label
from potluck._support.lazy import lazy
from potluck._support.log import printable

# The outline has up to this many parts from each of this many levels.
_WIDTH, _DEPTH = 128, 10
_MAX_TEXT = 60
# A sequence is shown in one piece up to the first length, and by its items up to the second.
_MAX_SHOWN_ITEMS, _MAX_LISTED_ITEMS = 8, 32
# A path with one of these labels is ambiguous, or would mean nothing to a user.
_UNTELLING = (".__code__", ".keys()", "[...]", ".__dataclass_", ".__match_args__", ".__reduce__")
_IMPLIED = re.compile(r"(\.__class__|\.__bases__|\.__func__|\.__wrapped__)+(?=[. (])")
_SECRET_NAME = re.compile(
    r"token(?!i[sz])|key|secret|passw|passphrase|pwd|credential|auth(?!or)|cookie|signature|dsn"
    r"|header|environ|getenv|argv",
    re.IGNORECASE,
)
# This matches credentials in a URL or a connection string, and a long run that looks random.
_SECRET_TEXT = re.compile(r":.*@|\w=|[A-Za-z0-9+]{20}|^bearer |^basic ", re.IGNORECASE)
_SHORTEST_SECRET = 4


def first_difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """Where two outlines first differ, as in `dataset.transform.size: 224 against 192`."""
    return _native.first_difference(list(ours.items()), list(theirs.items()))


class Outline:
    def __init__(self, digest_plain: Callable[[object], bytes | None]) -> None:
        self.texts: dict[str, str] = {}
        self._digest_plain = digest_plain
        self._room = [_WIDTH] * (_DEPTH + 1)

    def has_room(self, level: int) -> bool:
        return level <= _DEPTH and self._room[level] > 0

    def add(self, steps: list[str], value: Any, digest: bytes, is_plain: bool = False) -> None:
        """Add the part at the end of `steps`. Of plain data, the items are added too."""
        level, last = len(steps) - 1, steps[-1]
        if not self.has_room(level) or not all(map(self._is_telling, steps[1:])):
            return
        # The keys under a secret's name may be secrets themselves.
        if last.startswith('["') and any(_SECRET_NAME.search(step) for step in steps[:-1]):
            return
        # Each torch module has a dozen of these, which would crowd out the settings.
        if last.startswith("._") and _is_one_of(value, dict, OrderedDict, set) and not value:
            return
        path = _IMPLIED.sub("", "".join(steps))
        text = None if _SECRET_NAME.search(path) else self._shown(value)
        if text is None and is_plain and _is_one_of(value, dict, list, tuple):
            items = value.items() if type(value) is dict else enumerate(value[:_MAX_LISTED_ITEMS])
            for key, item in list(items):
                if self.has_room(level + 1) and (part := self._digest_plain(item)):
                    self.add([*steps, key_label(key)], item, part, is_plain)
        self._room[level] -= 1
        self.texts.setdefault(printable(path), text or _described(value, digest))

    def end_with(self, name: str, value: object, digest: bytes) -> None:
        self.texts.pop(name, None)
        self.texts[name] = _described(value, digest)

    def _is_telling(self, step: str) -> bool:
        if step.startswith('["') and self._may_be_secret(step[2:-2]):
            return False
        return step.startswith((".", "[", " -> ", "()")) and not step.startswith(_UNTELLING)

    def _shown(self, value: Any, depth: int = 2) -> str | None:
        """The value as a user would write it, if it is small and no secret."""
        if _is_one_of(value, tuple, list):
            is_small = depth > 0 and len(value) <= _MAX_SHOWN_ITEMS
            is_shown = is_small and all(self._shown(item, depth - 1) for item in value)
        elif _is_one_of(value, str, PosixPath):
            is_shown = len(str(value)) <= _MAX_TEXT and not self._may_be_secret(str(value))
        elif type(value) is int:
            is_shown = value.bit_length() <= 64
        else:
            is_shown = value is None or _is_one_of(
                value, bool, float, np.int64, np.float32, np.float64
            )
        return text if is_shown and len(text := repr(value)) <= _MAX_TEXT else None

    def _may_be_secret(self, text: str) -> bool:
        return bool(_SECRET_TEXT.search(text)) or any(secret in text for secret in self._secrets)

    @lazy
    def _secrets(self) -> list[str]:
        """A dataset may keep a secret from the environment under an innocent name."""
        return [
            value
            for name, value in os.environ.items()
            if name not in ("PWD", "OLDPWD")
            and _SECRET_NAME.search(name)
            and len(value) >= _SHORTEST_SECRET
        ]


def _described(value: Any, digest: bytes) -> str:
    words = type(value).__name__
    if _is_one_of(value, list, tuple, dict, set, frozenset):
        words = f"{words} of {len(value)}"
    elif issubclass(type(value), type):
        words = value.__name__
    elif type.__subclasscheck__(Enum, type(value)):
        words = f"{words}.{value._name_}"
    elif value is None:
        words = "None"
    return f"{printable(words[:_MAX_TEXT])} #{digest[:4].hex()}"


def _is_one_of(value: object, *classes: type) -> bool:
    """Whether that is its very class. No metaclass of the user's has a say."""
    return any(type(value) is cls for cls in classes)
