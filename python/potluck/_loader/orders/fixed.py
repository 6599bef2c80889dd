"""`order="fixed"` over a map-style dataset: the sampler's batches, read as they are needed."""

import array
import copy
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from potluck._loader import base
from potluck._loader.feed import Feed
from potluck._loader.indices import Indices, from_bitmap, shuffled, to_bitmap, without
from potluck._loader.orders.base import Epochs, Pass, Ticket
from potluck._loader.plan import Plan
from potluck._loader.state import State, pack, unpack
from potluck._seeding import mix
from potluck.errors import InvalidArgument

# Substitutes for a sampler without a length come from this many of its first batches.
_SPARE_BATCHES = 1024


class FixedPass(Pass):
    def __init__(self, plan: Plan, epochs: Epochs) -> None:
        super().__init__(plan, epochs)
        keys, saved = plan.keys, epochs.resumed
        self._shard: Callable[[], Indices] | None = None
        """Lists the whole pass, where ranks can trade what is left of it."""
        self._reach = self._check = 0
        """One more than the number of the last batch delivered, and that batch's checksum."""
        self._gaps: set[int] = set()
        """The batches before that one which were not delivered."""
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
        if plan.skips_errors:
            head = list(itertools.islice(batches, self._length or _SPARE_BATCHES))
            batches, self.spares = itertools.chain(head, batches), list(itertools.chain(*head))
        self._tickets = _tickets_of(batches)
        self._set_seeds(epochs.base_seed or 0)
        self._has_final_seed = bool(saved) or plan.seed is not None
        if saved:
            self.seed = saved["seed"]
            self._fast_forward(saved)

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
        batches, drawn = keys.open(steps, seed)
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
        for ticket in itertools.islice(self._tickets, saved["reach"]):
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
            # Without a length the sampler may be endless, and so would be the log.
            if self._length is not None:
                self.log.extend(_integers(ticket.keys))
        super().settle(ticket, indices, delivered)
        # Frameworks stop at `len`, without asking for the end.
        self.is_complete |= self._reach == self._length and not self._open and not self._again

    def progress(self) -> tuple[int, int | None]:
        return self._reach - len(self._gaps), self._length

    def saved(self) -> State:
        place = {"reach": self._reach, "gaps": sorted(self._gaps), "check": self._check}
        saved = {"seed": self.seed, **self._start, **place}
        if self._shard:
            saved["undelivered"] = pack(to_bitmap(without(self._shard(), self.log)))
        return saved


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
