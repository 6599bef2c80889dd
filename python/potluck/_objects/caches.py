"""What `functools.lru_cache` holds, which is where many programs keep their settings."""

import functools
import gc
from typing import Any

from potluck._objects import origins
from potluck._objects.trace import Tracer
from potluck._objects.traversal import UNREADABLE, Parts

LRU_CACHE = type(functools.cache(id))


def lru_cache_parts(tracer: Tracer, cached: Any) -> Parts:
    yield ".__wrapped__", cached.__wrapped__
    if origins.is_library(getattr(cached.__wrapped__, "__module__", None)):
        tracer.trace.has_hidden_memory = True
        return
    entries = _entries(cached)
    if len(entries) != cached.cache_info().currsize:
        yield UNREADABLE
    if () in entries:
        yield "()", entries.pop(())
    if entries:
        yield "(...)", entries


def _entries(cached: Any) -> dict[object, object]:
    """The results by their arguments. `functools` shows them only to the garbage collector."""
    referents = gc.get_referents(cached)
    own = vars(cached)
    at = max(at for at, each in enumerate(referents) if type(each) is dict and each is not own)
    if cached.cache_info().maxsize is None:
        return dict(referents[at])
    # A cache with a limit first lists each key with its result, between references to classes.
    order, start = list(referents[at]), int(referents[0] is type(cached))
    stride = (at - start) // max(1, len(order)) or 1
    results = {id(referents[key]): referents[key + 1] for key in range(start, at, stride)}
    return {key: results[id(key)] for key in order}
