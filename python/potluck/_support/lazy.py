"""An attribute that is worked out when it is first read."""

from collections.abc import Callable
from typing import Generic, TypeVar

_Owner = TypeVar("_Owner")
_Value = TypeVar("_Value")


class lazy(Generic[_Owner, _Value]):
    """`functools.cached_property` without a lock.

    Before Python 3.12, that one holds a lock for all instances of a class while it computes. If
    another thread forks a worker just then, the worker waits for the lock for ever.
    """

    def __init__(self, compute: Callable[[_Owner], _Value]) -> None:
        self._compute = compute

    def __get__(self, instance: _Owner | None, owner: type | None = None) -> _Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
