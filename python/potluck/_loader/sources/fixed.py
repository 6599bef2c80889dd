"""`order="fixed"` over a map-style dataset: the sampler's batches, read as they are needed."""

import array
import copy
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from potluck._loader import base
from potluck._loader.connection import FeedConnection
from potluck._loader.indices import Indices, from_bitmap, shuffled, to_bitmap, without
from potluck._loader.lanes import to_store
from potluck._loader.pass_seeds import agreed_seed
from potluck._loader.plan import Plan
from potluck._loader.sources.base import Epochs, Ticket
from potluck._loader.sources.indexed import IndexedPass
from potluck._loader.sources.sampler_start import SamplerStart
from potluck._loader.state import State, pack, unpack
from potluck._workers.stateful import StreamPosition
from potluck.errors import InvalidArgument

# Substitutes are drawn from all the keys of a pass that has at most this many batches.
_MAX_LISTED_BATCHES = 1 << 17
# With more, an unknown number or a stateful sampler, they come from this many first batches.
_SPARE_BATCHES = 1024
_MAX_LOG = 1 << 26


class _Anchor(NamedTuple):
    """A stateful sampler's state after the last batch before which none is missing, and the number,
    position and checksum with which the next ticket goes on. A resumed pass starts from here."""

    state: bytes | None = None
    number: int = 0
    position: int = 0
    check: int = 0


class FixedPass(IndexedPass):
    _logs_keys = True

    def __init__(self, plan: Plan, epochs: Epochs) -> None:
        super().__init__(plan, epochs)
        keys, saved = plan.keys, epochs.resumed
        self._shard: Callable[[], Indices] | None = None
        """Lists this rank's indices, if a resumed job could divide the rest among other ranks."""
        self._reach = self._check = 0
        """One more than the number of the last batch settled, and that batch's checksum."""
        self._gaps: set[int] = set()
        """The batches before that one which were not delivered."""
        self._anchor = _Anchor()
        if saved and "anchor" in saved:
            self._anchor = _Anchor(unpack(saved["anchor"][0]), *saved["anchor"][1:])
            self._reach, self._check = self._anchor.number, self._anchor.check
        self._tracker = keys.tracker(self._anchor.state)
        if self._tracker and not self._anchor.state:
            self._anchor = _Anchor(self._tracker.snapshot())
        self._start: SamplerStart | None = None
        self._remainder: State = {}
        self._first_check = 0
        self._head: list[Any] = []
        """The keys of the first batches, from which substitutes are drawn."""
        self._has_all_spares = False
        if saved and "remainder" in saved:
            self._remainder = {"remainder": saved["remainder"]}
            listed = from_bitmap(unpack(saved["remainder"]))
            if getattr(keys.sampler, "shuffle", True):
                listed = shuffled(listed, saved["seed"])
            batches = base.in_batches(listed.tolist(), keys.batch_size, keys.drop_last)
            self._length: int | None = base.count_batches(
                len(listed), keys.batch_size, keys.drop_last
            )
            self._shard, self._tickets = listed.copy, self._tickets_of(lambda: batches)
        else:
            self._start = SamplerStart(plan, epochs, self._tracker)
            self._length, self._tickets = base.length_of(keys.source), self._tickets_of(self._read)
            self._note_shard()
        self._set_seeds(epochs.base_seed or 0)
        self._reads_again = bool(self.lanes and saved and saved.get("reads_again"))
        """True if the lanes resume from the pass's start, and make the delivered batches again."""
        self._knows_start = self._reads_again or not (saved and saved["reach"])
        """Whether the lanes' first states are those of the pass's start."""
        if saved:
            self.seed = saved["seed"]
            self._fast_forward(saved)

    @property
    def _has_room(self) -> bool:
        return bool(self._shard) or len(self.log) < _MAX_LOG

    @property
    def _is_stateful(self) -> bool:
        return bool(self._tracker and self._tracker.is_stateful)

    def _read(self) -> Iterator[list[Any]]:
        assert self._start
        self._note_shard()
        return self._start.read()

    def _note_shard(self) -> None:
        """Without workers, a `set_epoch` between `iter()` and the first batch still counts."""
        keys = self.plan.keys
        self.sampler_epoch = keys.sampler.epoch if keys.is_sharded else None
        if type(keys.sampler) is base.DistributedSampler:
            sampler, count = copy.copy(keys.sampler), (self._length or 0) * keys.batch_size
            self._shard = lambda: np.fromiter(sampler, np.uint32)[:count]

    def _tickets_of(self, read: Callable[[], Iterator[list[Any]]]) -> Iterator[Ticket]:
        start, tracker = self._anchor, self._tracker
        position, check = start.position, start.check
        for number, keys in enumerate(read(), start.number):
            check = zlib.crc32(_integers(keys) or str(len(keys)).encode(), check)
            self._first_check = self._first_check or check
            if self.plan.skips_errors and number - start.number < self._spare_batches:
                self._head += keys
            state = tracker.snapshot() if tracker else None
            yield Ticket(number, position, keys, check, source_state=state)
            position += len(keys)

    @property
    def _spare_batches(self) -> int:
        is_listed = 0 < (self._length or 0) <= _MAX_LISTED_BATCHES and not self._is_stateful
        return (is_listed and self._length) or _SPARE_BATCHES

    def why_order_is_kept(self) -> str | None:
        plan = self.plan
        is_default = not plan.is_order_given and plan.seed is None
        return plan.keys.chosen_by if is_default and plan.keys.is_uniform_shuffle else None

    def spares(self) -> Sequence[Any]:
        if not self._has_all_spares:
            self._has_all_spares = True
            self.read_ahead(self._spare_batches)
        return self._head

    def read_ahead(self, count: int) -> None:
        self._again.extend(itertools.islice(self._tickets, max(0, count - len(self._again))))

    def _fast_forward(self, saved: State) -> None:
        for ticket in itertools.islice(self._tickets, saved["reach"] - self._reach):
            is_gap = ticket.number in saved["gaps"]
            if self._reads_again:
                self._again.append(replace(ticket, is_repeat=not is_gap))
            elif is_gap:
                self._again.append(replace(ticket, is_in_turn=False))
            self._note_settled(ticket, delivered=not is_gap)
        if (self._reach, self._check) != (saved["reach"], saved["check"]):
            raise InvalidArgument(
                "the sampler does not repeat the order that the loaded state began. Use the same "
                "sampler, batch size and seed; a sampler with a state of its own needs it restored"
            )

    def attach(self, connection: FeedConnection) -> None:
        if connection.sharing and not self._has_final_seed:
            self.read_ahead(1)
            self.seed = agreed_seed(self.plan, connection, self.number, self._first_check)
            self._has_final_seed = True
        self._choose_own_seed(connection)
        super().attach(connection)

    def _note_settled(self, ticket: Ticket, delivered: bool) -> None:
        if ticket.number >= self._reach:
            if ticket.number > self._reach or not delivered:
                self._gaps.update(range(self._reach, ticket.number + 1))
            self._reach, self._check = ticket.number + 1, ticket.check
        if not delivered:
            return
        self._gaps.discard(ticket.number)
        if ticket.source_state and not self._gaps and ticket.number + 1 == self._reach:
            position = ticket.position + len(ticket.keys)
            self._anchor = _Anchor(ticket.source_state, self._reach, position, self._check)
        # A sampler may be endless, whatever its length, and so would be the log.
        if self._logs_keys and ticket.number < (self._length or 0) and self._has_room:
            self.log.extend(_integers(ticket.keys))

    def settle(self, ticket: Ticket, indices: bytes, delivered: bool) -> None:
        self._note_settled(ticket, delivered)
        super().settle(ticket, indices, delivered)
        # Frameworks stop at `len`, without asking for the end.
        self.is_complete |= self._reach == self._length and not self._open and not self._again

    def progress(self) -> tuple[int, int | None]:
        return self._reach - len(self._gaps), self._length

    def saved(self) -> State:
        place = {"reach": self._reach, "gaps": sorted(self._gaps), "check": self._check}
        saved = {"seed": self.seed, **(self._start.saved() if self._start else self._remainder)}
        saved |= place
        can_read_again = self._knows_start and not self._anchor.state
        if self.lanes and can_read_again and (self._reads_again or self.lanes.is_partial()):
            saved |= {"lanes": to_store(self.lanes.first_states), "reads_again": True}
        elif self.lanes:
            saved["lanes"] = to_store(self.lanes.states)
        if self._anchor.state:
            saved["anchor"] = [pack(self._anchor.state), *self._anchor[1:]]
        if self._shard:
            saved["undelivered"] = pack(to_bitmap(without(self._shard(), self.log)))
        return saved

    def final_positions(self) -> list[StreamPosition]:
        has_ended = self._is_stateful and self._tracker and self._tracker.has_ended
        return [StreamPosition(self._anchor.state, 1)] if has_ended and self._anchor.state else []


def _integers(keys: list[Any]) -> "array.array[int]":
    try:
        return array.array("I", keys)
    except (TypeError, OverflowError):
        return array.array("I")
