"""Spares a loader from reading a million file names again before every pass."""

from typing import Any, NamedTuple

from potluck._native import PlainHasher, holds_same

_LONG = 10_000


class _Known(NamedTuple):
    kind: type
    rows: tuple[object, ...]
    """Holding them keeps any other object from taking the address of one."""
    digest: bytes
    has_local_path: bool


class Tables:
    """Digests of long lists of immutable rows. One holds while its rows are the same objects."""

    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}
        self._earlier: dict[int, _Known] = {}

    def begin_walk(self) -> None:
        """What the walk does not meet is forgotten at the next."""
        self._earlier, self._known = self._known, {}

    def digest(self, value: Any, hasher: PlainHasher) -> bytes | None:
        if type(value) not in (list, tuple) or len(value) < _LONG:
            return hasher.digest(value)
        known = self._known.get(id(value)) or self._earlier.pop(id(value), None)
        if known is None or known.kind is not type(value) or not holds_same(value, known.rows):
            rows, seen_before, hasher.saw_local_path = tuple(value), hasher.saw_local_path, False
            digest = hasher.digest(value)
            has_local_path = hasher.saw_local_path
            hasher.saw_local_path |= seen_before
            if digest is None or hasher.saw_mutable_part:
                return digest
            known = _Known(type(value), rows, digest, has_local_path)
        self._known[id(value)] = known
        hasher.saw_local_path |= known.has_local_path
        return known.digest
