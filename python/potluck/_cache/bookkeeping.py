"""Three things that an `Identity` keeps track of in each process."""

import weakref
from dataclasses import dataclass, field

from potluck._cache.disk import Disk, Written
from potluck._frameworks.callers import reading_iterator

# Checks may cost this much, or as much as this many of them, beyond what the calls are worth.
_ALLOWED_NANOSECONDS = 10_000_000_000
_ALLOWED_CHECKS = 16


class Epoch:
    """Tells when the script begins another epoch, before which it may have edited its data."""

    def __init__(self) -> None:
        self.calls: set[bytes] = set()
        """The digests of the arguments that this epoch has had."""
        self._iterators = weakref.WeakSet[object]()

    def has_new_iterator(self) -> bool:
        """An epoch need not repeat a call, as on one of many ranks, but it has a new iterator."""
        if (iterator := reading_iterator()) is None or iterator in self._iterators:
            return False
        self._iterators.add(iterator)
        return True


class Costs:
    """Weighs the time that checks take against the time that the cache can save."""

    def __init__(self) -> None:
        self.last_fingerprint = 0
        self.are_too_high = False
        self._balance = self._largest = 0

    def add_call(self, nanoseconds: int) -> None:
        self._balance += nanoseconds

    def add_check(self, nanoseconds: int) -> None:
        """Counts one look at all of the function's data, or at the folders of a call."""
        self._balance -= nanoseconds
        self._largest = max(self._largest, nanoseconds)
        allowed = max(_ALLOWED_NANOSECONDS, _ALLOWED_CHECKS * self._largest)
        self.are_too_high |= -self._balance > allowed


@dataclass
class Pending:
    """Entries that are written, and that other jobs must not find before a check has passed."""

    subject: object
    """The function. It is held only while there are such entries, or its instance would be too."""
    disk: Disk
    entries: list[Written] = field(default_factory=list)
    nanoseconds: int = 0
    """How long their calls took."""
    unchecked_nanoseconds: int = 0
    """How long those took that came after the last check of the data."""
