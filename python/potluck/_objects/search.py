"""Finds what some objects reach, without reading their arrays and tables. Every worker does so."""

from collections.abc import Callable
from typing import Any

import numpy as np

from potluck._native import PlainHasher
from potluck._objects import data
from potluck._objects.describers import Describer
from potluck._objects.trace import Trace, Tracer
from potluck._objects.traversal import Parts
from potluck._support.interception import Alias, original_of


class _Search(Tracer):
    def __init__(self) -> None:
        super().__init__(Trace())
        self._describer = Describer(self)
        self._plain = PlainHasher(set(), data.simplify, data.MAX_PLAIN_LENGTH)

    def enter(self, label: str, value: Any) -> Parts | None:
        if not self.is_new(value):
            return None
        self.add_to_trace(value)
        # Native code tells quickly that a container holds nothing but numbers and strings.
        return None if self._plain.digest(value) else self._describer.parts(value)

    def items(self, container: Any) -> Parts:
        return self._first_rows(data.items(container), 1 + issubclass(type(container), dict))

    def elements(self, value: Any) -> Parts:
        if issubclass(type(value), np.ndarray) and value.dtype.hasobject:
            array = np.ndarray.view(value, np.ndarray)
            rows = ((".flat", it.item() if array.dtype.names else it) for it in array.flat)
            yield from self._first_rows(rows, 1)

    def _first_rows(self, parts: Parts, parts_per_row: int) -> Parts:
        """The rest of a table is read only if its first rows hold a random generator."""
        before = len(self.trace.generators)
        for count, part in enumerate(parts, 1):
            yield part
            is_last = count == data.MAX_PLAIN_LENGTH * parts_per_row
            if is_last and len(self.trace.generators) == before:
                return

    def code_fact(self, label: str, find: Callable[[], object]) -> Parts:
        yield from ()

    def uncounted(self, label: str, value: object) -> Parts:
        yield label, value

    def derived(self, label: str, value: object, derive: Callable[[Any], object]) -> Parts:
        yield label, value


def search(*roots: object) -> Trace:
    visitor = _Search()
    visitor.visit(*roots)
    return visitor.trace


def held_generators(*roots: object) -> list[Any]:
    """The random generators that `roots` reach, each once, in a repeatable order."""
    return search(*roots).generators


def aliases_in(trace: Trace, function_ids: set[int]) -> tuple[list[Alias], set[int]]:
    """Where the code holds these functions under names of its own, as after `from cv2 import
    imread`. Also returns the ids of those that it holds without a name, as in a list."""
    held = function_ids.intersection(map(id, trace.values))
    if not held:
        return [], held
    names = [(_namespace(owner), key) for owner, key in trace.lookups]
    names += [(space, key) for space in map(_namespace, trace.values) for key in space]
    aliases = [(space, key) for space, key in names if id(original_of(space.get(key))) in held]
    named = {id(original_of(space[key])) for space, key in aliases}
    items = (item for value in trace.values if type(value) in (list, tuple) for item in value)
    return aliases, (held - named) | held.intersection(map(id, items))


def _namespace(value: Any) -> Any:
    if type(value) is dict:
        return value
    has_own = type(value).__dictoffset__ and not issubclass(type(value), type)
    return object.__getattribute__(value, "__dict__") if has_own else {}
