"""What the processes of one job know together about a cached function.

A job is a process and its loaders' workers. Every process has a table of counters in shared
memory, and a worker uses that of the process that started it.
"""

import collections
import enum
import itertools
import math
import multiprocessing
import os
import weakref

from potluck import _native
from potluck._support import log
from potluck._support.worker_info import get_worker_info

# The first 64 hits are all rechecked. After that, the gaps between rechecks are 128, 256, 384...
_FIRST_CHECKS = 64
_GAP = 128

# The counters of a record. They are plain integers, because each call reads several.
HITS, MISSES, RECHECKS, SAVED_NANOSECONDS, EVENTS = range(5)


class Uncacheable(Exception):
    """A result cannot be looked up or stored. The message says why, and how to mend that."""


class Event(enum.IntEnum):
    """Something that is done, or told to the user, once for each job."""

    RANDOM = 1
    MISMATCH = 2
    UNCACHEABLE = 4
    UNSTORABLE = 8
    DISK_FAULT = 16
    FULL = 32
    DRAWS = 64
    OTHER_SETTINGS = 128
    CHANGED_ITSELF = 256
    SEEDS_TRIED = 512


def is_checked(number: int) -> bool:
    """Whether to recheck a hit, given how many hits the job has had before it."""
    if number < _FIRST_CHECKS:
        return True
    steps, rest = divmod(number + 1 - _FIRST_CHECKS, _GAP)
    return rest == 0 and math.isqrt(8 * steps + 1) ** 2 == 8 * steps + 1


class _Process:
    def __init__(self) -> None:
        # The table is made at once, because the first to need it may be a worker.
        self.table = _native.JobCounters()
        self.stores = weakref.WeakValueDictionary[object, _native.CacheStore]()
        """Functions with one directory and limit share a store."""
        self._is_worker = False

    def join_trainer(self) -> None:
        """Use the trainer's table from now on, if this process has become a worker."""
        if not self._is_worker and get_worker_info() is not None:
            self._is_worker = True
            if (parent := multiprocessing.parent_process()) and parent.pid:
                self.table = _native.JobCounters.of_process(parent.pid) or self.table


process = _Process()
"""A forked child gets a new one. An object that remembers another knows that it was inherited."""


def _after_fork() -> None:
    global process
    process = _Process()


os.register_at_fork(after_in_child=_after_fork)
_numbers = collections.defaultdict[str, itertools.count](itertools.count)  # type: ignore[type-arg]


def new_record(name: str) -> int:
    """The id of the counters of a function that has just been wrapped.

    A spawned worker imports modules anew, and so wraps their functions again. Those must get the
    ids that they have in the trainer, so an id depends only on the name and its earlier uses.
    """
    digest = _native.digest_bytes(ascii((name, next(_numbers[name]))).encode())
    return int.from_bytes(digest[:8], "little")


class Counters:
    """One record in the job's table."""

    def __init__(self, record: int) -> None:
        self._record = record

    @staticmethod
    def of_tally(number: int) -> "Counters":
        """What all functions have done for a loader. The other ids are hashes, and not small."""
        return Counters(number)

    def under(self, digest: bytes) -> "Counters":
        """Separate counters for the calls that were made with one set of settings."""
        return Counters(self._record ^ int.from_bytes(digest[:8], "little"))

    def add(self, counter: int, amount: int = 1) -> int:
        """Add to a counter, and return what it was before."""
        return process.table.add(self._record, counter, amount)

    def get(self, counter: int) -> int:
        return process.table.add(self._record, counter, 0)

    def is_first(self, event: Event) -> bool:
        """Note an event, and return whether it is new to the job."""
        return not process.table.set_bits(self._record, EVENTS, event) & event

    def warn_once(self, event: Event, message: str) -> None:
        if self.is_first(event):
            log.warn(message)
