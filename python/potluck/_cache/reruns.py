"""The misses that are too cheap for a check of their own, and are run again to be stored.

A script may edit a function's data before a call and undo that afterwards. So a result is stored
only if all the data is checked before the script goes on. With much data and quick calls, those
checks would take time in the square of the dataset's size. Such a call's result is therefore not
stored, and only its arguments are kept. Later many such calls run again in a row, with no code of
the script's between them, and share the checks before and after.
"""

import sys
from typing import Any, NamedTuple

from potluck._objects.data import CONTAINERS, SCALARS, contents

# Calls run again once they have taken this many times as long as a check does.
CALLS_PER_CHECK = 10
# A check may take this many times as long as its calls. A second run has costs besides its time.
_MAX_CHECK_PER_CALL = 2
# Checks may take this much on top, so that a short job runs no call twice.
_ALLOWED_NANOSECONDS = 1_000_000_000
# Calls also run again once their arguments keep this much memory alive.
_MAX_HELD_BYTES = 64 << 20
_BYTES_OF_AN_UNKNOWN_OBJECT = 1 << 20
_MAX_DEPTH = 4


class Rerun(NamedTuple):
    """A call without its function, whose instance must not be kept alive."""

    settings: bytes
    digest: bytes
    arguments: tuple[Any, ...]
    """These are as the key has them, and the next two as the function gets them."""
    positional: tuple[Any, ...]
    named: dict[str, Any]
    seeds_itself: bool


class Reruns:
    def __init__(self) -> None:
        self.check_nanoseconds = 0
        """What the last check took."""
        self._credit = _ALLOWED_NANOSECONDS
        self._waiting: dict[bytes, Rerun] = {}
        self._nanoseconds = self._held_bytes = 0

    def note_check(self, nanoseconds: int) -> None:
        self.check_nanoseconds = nanoseconds
        self._credit -= nanoseconds

    def pays_for_check(self, nanoseconds: int) -> bool:
        """Whether a call that took this long is checked at once. If so, its time is credited."""
        worth = _MAX_CHECK_PER_CALL * nanoseconds
        pays = worth >= self.check_nanoseconds or (self._credit >= 0 and not self._waiting)
        self._credit += worth if pays else 0
        return pays

    def add(self, rerun: Rerun, nanoseconds: int) -> None:
        self._waiting[rerun.digest] = Rerun(*map(_with_own_containers, rerun))
        self._nanoseconds += nanoseconds
        self._held_bytes += sum(map(_size_of, contents(rerun.arguments)))

    def are_due_before(self, digest: bytes) -> bool:
        """Whether they must run before the call with these arguments. If that is one of them, the
        epoch is over, and no more new calls may come."""
        return bool(self._waiting) and (
            digest in self._waiting
            or self._nanoseconds >= CALLS_PER_CHECK * self.check_nanoseconds
            or self._held_bytes >= _MAX_HELD_BYTES
        )

    def take(self, settings: bytes) -> list[Rerun]:
        """Empties the list, and returns the calls that were made under `settings`."""
        waiting, self._waiting = self._waiting, {}
        self._nanoseconds = self._held_bytes = 0
        return [rerun for rerun in waiting.values() if rerun.settings == settings]

    def forgive_debt(self) -> None:
        """The next calls get a check again, since as rows of a batch they may well pay for it."""
        self._credit = max(self._credit, 0)


def _with_own_containers(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Scripts often add the result to the dict that they passed."""
    if type(value) is dict and depth:
        return {key: _with_own_containers(item, depth - 1) for key, item in value.items()}
    if type(value) in (tuple, list) and depth:
        return type(value)(_with_own_containers(item, depth - 1) for item in value)
    return value


def _size_of(value: Any) -> int:
    """The memory of the value itself, without that of the items in it."""
    if issubclass(type(value), (*SCALARS, *CONTAINERS)) or hasattr(type(value), "__fspath__"):
        return sys.getsizeof(value)
    try:
        return int(value.nbytes)
    except (AttributeError, RuntimeError, TypeError):
        return _BYTES_OF_AN_UNKNOWN_OBJECT
