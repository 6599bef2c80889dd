"""`order="fixed"` over a map-style dataset: the sampler's batches, read as they are needed."""

import array
import copy
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from potluck._loader import base
from potluck._loader.feed import Feed
from potluck._loader.indices import Indices, from_bitmap, shuffled, to_bitmap, without
from potluck._loader.orders.base import Epochs, Pass, Ticket
from potluck._loader.plan import Plan
from potluck._loader.state import State, pack, unpack
from potluck._seeding import mix
from potluck._stateful import Place, Tracker
from potluck.errors import InvalidArgument

# Substitutes come from all batches of a pass that has at most the second number. With more, with
# an unknown number or with a stateful sampler, they come from the first so many.
_SPARE_BATCHES, _MAX_LISTED_BATCHES = 1024, 1 << 17
_MAX_LOG = 1 << 26


class _Anchor(NamedTuple):
    """Where a stateful sampler is after a run of delivered batches, and their next ticket."""

    mark: bytes | None = None
    number: int = 0
    position: int = 0
    check: int = 0


class FixedPass(Pass):
    _logs_keys = True

    def __init__(self, plan: Plan, epochs: Epochs) -> None:
        super().__init__(plan, epochs)
        keys, saved = plan.keys, epochs.resumed
        self._shard: Callable[[], Indices] | None = None
        """Lists the whole pass, where ranks can trade what is left of it."""
        self._reach = self._check = 0
        """One more than the number of the last batch delivered, and that batch's checksum."""
        self._gaps: set[int] = set()
        """The batches before that one which were not delivered."""
        self._anchor = _Anchor()
        if saved and "anchor" in saved:
            self._anchor = _Anchor(unpack(saved["anchor"][0]), *saved["anchor"][1:])
            self._reach, self._check = self._anchor.number, self._anchor.check
        self._tracker = keys.tracker(self._anchor.mark)
        if self._tracker and not self._anchor.mark:
            self._anchor = _Anchor(self._tracker.mark())
        if saved and "remainder" in saved:
            self._start: State = {"remainder": saved["remainder"]}
            listed = from_bitmap(unpack(saved["remainder"]))
            if getattr(keys.sampler, "shuffle", True):
                listed = shuffled(listed, saved["seed"])
            batches = base.in_batches(listed.tolist(), keys.batch_size, keys.drop_last)
            self._length: int | None = base.count_batches(
                len(listed), keys.batch_size, keys.drop_last
            )
            self._shard = listed.copy
        else:
            batches, self._length = self._open_sampler(epochs), base.length_of(keys.source)
            if type(keys.sampler) is base.DistributedSampler:
                sampler, count = copy.copy(keys.sampler), (self._length or 0) * keys.batch_size
                self._shard = lambda: np.fromiter(sampler, np.uint32)[:count]
        self._tickets = _tickets_of(batches, self._anchor, self._tracker)
        if plan.skips_errors:
            is_listed = 0 < (self._length or 0) <= _MAX_LISTED_BATCHES and not self._is_stateful
            head = list(
                itertools.islice(self._tickets, self._length if is_listed else _SPARE_BATCHES)
            )
            self._tickets = itertools.chain(head, self._tickets)
            self.spares = [key for ticket in head for key in ticket.keys]
        self._set_seeds(epochs.base_seed or 0)
        self._has_final_seed = bool(saved) or plan.seed is not None
        if saved:
            self.seed = saved["seed"]
            self._fast_forward(saved)

    @property
    def _has_room(self) -> bool:
        return bool(self._shard) or len(self.log) < _MAX_LOG

    @property
    def _is_stateful(self) -> bool:
        return bool(self._tracker and self._tracker.is_stateful)

    def _open_sampler(self, epochs: Epochs) -> Iterator[list[Any]]:
        plan, keys, saved = self.plan, self.plan.keys, epochs.resumed
        seed = None if plan.seed is None else mix("shuffle", plan.seed, self.number)
        before = keys.random_states()
        if saved:
            steps, used = saved["steps"], saved["random"]
            keys.set_random_states({name: unpack(state) for name, state in used.items()})
        elif plan.workers.persistent and epochs.base_seed is not None:
            steps = ["iter"]
        elif plan.seed is not None:
            steps = ["draw", "iter"]
        else:
            # This is what torch does before it reads a sampler, so the indices are the same.
            steps = ["iter", "draw", "iter"] if plan.workers.count else ["iter", "draw"]
        batches, drawn = keys.open(steps, seed, self._tracker)
        epochs.base_seed = epochs.base_seed if drawn is None else drawn
        if saved:
            # The global generators are the trainer's, to restore or not.
            keys.set_random_states({name: before[name] for name in used.keys() - {"own", "loader"}})
        else:
            after = keys.random_states()
            used = {name: pack(state) for name, state in before.items() if state != after[name]}
        self._start = {"steps": steps, "random": used}
        return batches

    def _fast_forward(self, saved: State) -> None:
        for ticket in itertools.islice(self._tickets, saved["reach"] - self._reach):
            if ticket.number in saved["gaps"]:
                self._again.append(ticket)
            else:
                self.settle(ticket, b"", delivered=True)
        if (self._reach, self._check) != (saved["reach"], saved["check"]):
            raise InvalidArgument(
                "the sampler does not repeat the order that the loaded state began. Use the same "
                "sampler, batch size and seed; a sampler with a state of its own needs it restored"
            )

    def attach(self, feed: Feed) -> None:
        if feed.sharing and not self._has_final_seed:
            # Trainers in fixed order share only if they use one seed.
            self.seed = feed.agree_on_seed(self.seed, self.plan.keys.shard[0])
        self._has_final_seed = True
        feed.begin()

    def settle(self, ticket: Ticket, indices: bytes, delivered: bool) -> None:
        if delivered:
            self._gaps.update(range(self._reach, ticket.number))
            self._gaps.discard(ticket.number)
            if ticket.number >= self._reach:
                self._reach, self._check = ticket.number + 1, ticket.check
                if ticket.mark and not self._gaps:
                    position = ticket.position + len(ticket.keys)
                    self._anchor = _Anchor(ticket.mark, self._reach, position, self._check)
            # A sampler may be endless, whatever its length, and so would be the log.
            if self._logs_keys and ticket.number < (self._length or 0) and self._has_room:
                self.log.extend(_integers(ticket.keys))
        super().settle(ticket, indices, delivered)
        # Frameworks stop at `len`, without asking for the end.
        self.is_complete |= self._reach == self._length and not self._open and not self._again

    def progress(self) -> tuple[int, int | None]:
        return self._reach - len(self._gaps), self._length

    def saved(self) -> State:
        place = {"reach": self._reach, "gaps": sorted(self._gaps), "check": self._check}
        saved = {"seed": self.seed, **self._start, **place}
        if self._anchor.mark:
            saved["anchor"] = [pack(self._anchor.mark), *self._anchor[1:]]
        if self._shard:
            saved["undelivered"] = pack(to_bitmap(without(self._shard(), self.log)))
        return saved

    def final_places(self) -> list[Place]:
        has_ended = self._is_stateful and self._tracker and self._tracker.has_ended
        return [Place(self._anchor.mark, ends=1)] if has_ended and self._anchor.mark else []


def _tickets_of(
    batches: Iterator[list[Any]], start: _Anchor, tracker: Tracker | None
) -> Iterator[Ticket]:
    position, check = start.position, start.check
    for number, keys in enumerate(batches, start.number):
        check = zlib.crc32(_integers(keys) or str(len(keys)).encode(), check)
        yield Ticket(number, position, keys, check, mark=tracker.mark() if tracker else None)
        position += len(keys)


def _integers(keys: list[Any]) -> "array.array[int]":
    try:
        return array.array("I", keys)
    except (TypeError, OverflowError):
        return array.array("I")
