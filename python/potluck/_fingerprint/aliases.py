"""Finds where code holds an intercepted function under a name of its own.

`from cv2 import imread` goes around the module's name for it, so that name must be replaced too.
"""

from typing import Any

from potluck._fingerprint.parts import Trace
from potluck._support.interception import Alias, original_of


def aliases_in(trace: Trace, function_ids: set[int]) -> tuple[list[Alias], set[int]]:
    """The names for these functions, and the ids of those that are held without a name."""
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
