"""One iterator, read by many threads through a window of its newest elements."""

import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar, cast

from potluck._native import WindowCore
from potluck.errors import Cancelled, InvalidArgument

T = TypeVar("T")


class WindowStats(NamedTuple):
    hits: int
    """Reads of an element that another read produced."""
    misses: int
    """Reads that extended the window."""
    bytes: int
    """The size of the elements held."""


class SharedWindow(Generic[T]):
    """Shares the newest `max_bytes` of `source` between trainers, each at its own pace.

    Nobody waits for a slower trainer: it skips what was evicted. Elements are not copied.
    `size_of(element)` gives bytes; the default adds up arrays, text and 8 for each number.
    """

    def __init__(
        self, source: Iterable[T], max_bytes: int, size_of: Callable[[T], int] | None = None
    ) -> None:
        next_element = source.__next__ if hasattr(source, "__next__") else iter(source).__next__
        measure = _payload_bytes if size_of is None else size_of

        def produce() -> tuple[T, int] | None:
            try:
                element = next_element()
            except StopIteration:
                return None
            return element, _byte_count("the result of size_of", measure(element))

        self._core = WindowCore(produce, _byte_count("max_bytes", max_bytes))

    def get(self, trainer_id: str) -> T:
        """Returns this trainer's next element. Raises `StopIteration` after the last."""
        if not isinstance(trainer_id, str):
            raise InvalidArgument(f"the trainer id must be a string, not {trainer_id!r}")
        return cast(T, self._core.get(trainer_id))

    def cancel(self, error: BaseException | None = None) -> None:
        """Makes every waiting and later read raise `error`, by default `Cancelled`."""
        if error is None:
            error = Cancelled("the window was cancelled")
        if not isinstance(error, BaseException):
            raise InvalidArgument(f"the error must be an exception, not {error!r}")
        self._core.cancel(error)

    @property
    def cancelled(self) -> bool:
        return self._core.cancelled

    def stats(self) -> WindowStats:
        return WindowStats(*self._core.stats())


def _byte_count(what: str, value: Any) -> int:
    if not hasattr(value, "__index__") or not 0 <= operator.index(value) < 2**64:
        raise InvalidArgument(f"{what} must be a whole number of bytes, not {value!r}")
    return operator.index(value)


def _payload_bytes(value: Any) -> int:
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    if isinstance(value, int | float):
        return 8
    if isinstance(value, str):
        value = value.encode(errors="replace")
    if isinstance(value, Mapping):
        value = list(value.values())
    # Never 0, or a stream of empty elements would not be evicted.
    if isinstance(value, bytes | bytearray):
        return len(value) or 1
    if isinstance(value, list | tuple):
        return sum(map(_payload_bytes, value)) or 1
    return sys.getsizeof(value)
