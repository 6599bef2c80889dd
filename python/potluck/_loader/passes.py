"""One epoch of one trainer: which batches to ask for, and which were delivered.

A batch counts as delivered only when `next()` returns it.
"""

import array
import collections
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from potluck._loader.sampling import Indices, mix
from potluck.errors import InvalidArgument


@dataclass
class Ticket:
    """One batch to ask for."""

    number: int
    position: int
    """Of its first sample in the pass. For a stream, the worker to ask."""
    keys: Any
    """What a sampler gave. Where the feed picks the samples, only their count matters."""
    check: int = 0
    """A checksum of the sampler's indices up to and including these."""

    def listed(self) -> list[Any]:
        keys: list[Any] = self.keys.tolist() if isinstance(self.keys, np.ndarray) else self.keys
        return keys


class Delivery(NamedTuple):
    """The answer to a ticket."""

    batch: Any
    ticket: Ticket
    indices: bytes
    hits: int
    misses: int
    skipped: int


class Pass:
    def __init__(self, number: int, seed: int | None) -> None:
        self.number = number
        self.seed = seed
        """None until the feed is known: unseeded trainers in fixed order take the feed's."""
        self.log = array.array("I")
        """The delivered indices, in order."""
        self.is_complete = False
        self.spares: Sequence[Any] = ()
        """The keys from which substitutes are drawn."""
        self.origin: dict[str, Any] = {}
        """What it takes to begin this pass again. It goes into a stored state as it is."""
        self._open: dict[int, Ticket] = {}
        self._again: collections.deque[Ticket] = collections.deque()
        self._tickets: Iterator[Ticket] = iter(())
        self.is_exhausted = False

    def ticket(self) -> Ticket | None:
        """The next batch to ask for, or None if there is none for now."""
        ticket = self._again.popleft() if self._again else next(self._tickets, None)
        if ticket is None:
            self.is_exhausted = True
            self._check_complete()
        else:
            self._open[ticket.number] = ticket
        return ticket

    def settle(self, ticket: Ticket, indices: bytes, delivered: bool) -> None:
        """Close a ticket. `indices` are those that the feed picked, if it did."""
        self._open.pop(ticket.number, None)
        self._check_complete()

    def restart(self) -> None:
        """Hand out the open tickets again, for another feed."""
        self._again = collections.deque([*self._open.values(), *self._again])
        self._open.clear()

    def progress(self) -> tuple[int, int | None]:
        """How many batches were delivered, and how many there are if that is known."""
        raise NotImplementedError

    def seed_for(self, *purpose: int | str) -> int:
        return mix(self.seed or 0, *purpose)

    def _check_complete(self) -> None:
        self.is_complete = self.is_exhausted and not self._open and not self._again


class AnyPass(Pass):
    """A set of indices, of which the first `urgent` are served before the others."""

    def __init__(self, number: int, seed: int, indices: Indices, urgent: int, batch_size: int):
        super().__init__(number, seed)
        self._indices, self._urgent, self._batch_size = indices, urgent, batch_size
        self._lost = array.array("I")
        self._numbers = itertools.count()
        self.restart()

    def restart(self) -> None:
        self._open.clear()
        self.is_exhausted = False
        pending = without(self._indices, self.log + self._lost)
        done, size = len(self._indices) - len(pending), self._batch_size
        self._tickets = (
            Ticket(number, done + start, pending[start : start + size])
            for start, number in zip(range(0, len(pending), size), self._numbers, strict=False)
        )

    def needs(self) -> list[bytes]:
        stages = np.split(self._indices, [self._urgent])
        return [to_bitmap(without(stage, self.log + self._lost)) for stage in stages]

    def settle(self, ticket: Ticket, indices: bytes, delivered: bool) -> None:
        (self.log if delivered else self._lost).frombytes(indices or ticket.keys.tobytes())
        super().settle(ticket, indices, delivered)
        self.is_complete |= len(self.log) + len(self._lost) == len(self._indices)

    def progress(self) -> tuple[int, int | None]:
        return -(-len(self.log) // self._batch_size), -(-len(self._indices) // self._batch_size)

    def undelivered(self) -> Indices:
        return without(self._indices, self.log)

    def overdue(self) -> Indices:
        """What the next pass should serve first, if this one is abandoned."""
        urgent = without(self._indices[: self._urgent], self.log + self._lost)
        return urgent if len(urgent) else without(self._indices, self.log + self._lost)


class FixedPass(Pass):
    """A sampler's batches, read as they are needed."""

    def __init__(
        self, number: int, seed: int | None, batches: Iterator[list[Any]], length: int | None
    ) -> None:
        super().__init__(number, seed)
        self.shard: Callable[[], Indices] | None = None
        """Lists the whole pass, where ranks can trade what is left of it."""
        self.reach = 0
        """One more than the number of the last batch delivered."""
        self.gaps: set[int] = set()
        """Batches before that which were not."""
        self.check = 0
        self._length = length
        self._tickets = _tickets_of(batches)

    def settle(self, ticket: Ticket, indices: bytes, delivered: bool) -> None:
        if delivered:
            self.gaps.update(range(self.reach, ticket.number))
            self.gaps.discard(ticket.number)
            if ticket.number >= self.reach:
                self.reach, self.check = ticket.number + 1, ticket.check
            # Without a length the sampler may be endless, and so would be the log.
            if self._length is not None:
                self.log.extend(_integers(ticket.keys))
        super().settle(ticket, indices, delivered)
        # Frameworks stop at `len`, without asking for the end.
        self.is_complete |= self.reach == self._length and not self._open and not self._again

    def progress(self) -> tuple[int, int | None]:
        return self.reach - len(self.gaps), self._length

    def fast_forward(self, reach: int, gaps: list[int], check: int) -> None:
        """Pass over the batches that a stored state has as delivered."""
        for ticket in itertools.islice(self._tickets, reach):
            if ticket.number in gaps:
                self._again.append(ticket)
            else:
                self.settle(ticket, b"", delivered=True)
        if (self.reach, self.check) != (reach, check):
            raise InvalidArgument(
                "the sampler does not repeat the order that the loaded state began. Use the same "
                "sampler, batch size and seed; a sampler with a state of its own needs it restored"
            )


class StreamPass(Pass):
    """An iterable dataset. Each worker is asked again when its last batch is delivered."""

    def __init__(self, number: int, seed: int, workers: int, depth: int) -> None:
        super().__init__(number, seed)
        self.delivered = 0
        self.replay = 0
        """How many batches to drop, because a stored state has them as delivered."""
        self._numbers = itertools.count()
        self.is_exhausted = True
        for _, worker in itertools.product(range(depth), range(workers)):
            self._ask(worker)

    def _ask(self, worker: int) -> None:
        self._again.append(Ticket(next(self._numbers), worker, None))

    def settle(self, ticket: Ticket, indices: bytes, delivered: bool) -> None:
        self.delivered += delivered
        self._ask(ticket.position)
        super().settle(ticket, indices, delivered)

    def progress(self) -> tuple[int, int | None]:
        return self.delivered, None

    def end(self, ticket: Ticket) -> None:
        """The ticket's worker has nothing more."""
        super().settle(ticket, b"", delivered=False)


def _tickets_of(batches: Iterator[list[Any]]) -> Iterator[Ticket]:
    position = check = 0
    for number, keys in enumerate(batches):
        check = zlib.crc32(_integers(keys) or str(len(keys)).encode(), check)
        yield Ticket(number, position, keys, check)
        position += len(keys)


def _integers(keys: list[Any]) -> "array.array[int]":
    try:
        return array.array("I", keys)
    except (TypeError, OverflowError):
        return array.array("I")


def is_among(indices: Indices, others: Any) -> Any:
    return np.isin(indices, np.asarray(others, np.uint32), kind="table")


def without(indices: Indices, others: Any) -> Indices:
    return indices[~is_among(indices, others)] if len(others) else indices


def to_bitmap(indices: Indices) -> bytes:
    present = np.zeros(int(indices.max()) + 1 if len(indices) else 0, bool)
    present[indices] = True
    return np.packbits(present, bitorder="little").tobytes()


def from_bitmap(bitmap: bytes) -> Indices:
    present = np.unpackbits(np.frombuffer(bitmap, np.uint8), bitorder="little")
    return np.flatnonzero(present).astype(np.uint32)
