"""What all orders have in common. A batch counts as delivered only when `next()` returns it."""

import array
import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from potluck._loader.feed import Feed
from potluck._loader.indices import Indices
from potluck._loader.keys import draw_seed
from potluck._loader.lanes import Lanes
from potluck._loader.pass_seeds import own_seed
from potluck._loader.plan import Plan
from potluck._loader.state import State
from potluck._random.seeding import mix
from potluck._support.messages import Lane, Origin
from potluck._workers.stateful import Place

# A pass that finds a changed file begins again. A file that changes all the time must not stop it.
_FILE_CHECKS = 3


@dataclass
class Ticket:
    """One batch to ask for."""

    number: int
    position: int
    """The place of its first sample in the pass."""
    keys: Any
    """What a sampler gave. Where the feed picks the samples, only their count matters."""
    check: int = 0
    """A checksum of the sampler's indices up to and including these."""
    slots: Indices | None = None
    """Under `order="any"`, the slots of those keys."""
    is_stateful: bool = False
    mark: bytes | None = None
    """The state of a stateful sampler or stream after this batch, unless it ended within it."""
    worker: int | None = None
    """The worker in whose lane it is, if it is in one."""
    lane_state: bytes = b""
    is_in_turn: bool = True
    """False for a batch that a resumed pass makes up for, whose lane has gone on without it."""
    is_repeat: bool = False
    """True for a batch that was delivered before, and is made only to move its lane on."""

    def listed(self) -> list[Any]:
        keys: list[Any] = self.keys.tolist() if isinstance(self.keys, np.ndarray) else self.keys
        return keys


class Delivery(NamedTuple):
    """The answer to a ticket."""

    batch: Any
    ticket: Ticket
    indices: bytes
    origins: list[Origin]
    hits: int
    misses: int
    skipped: int
    foreign: int = 0


@dataclass
class Epochs:
    """What one pass of a loader leaves to the next."""

    number: int = 0
    """The number of the next pass. A pass counts once the loop has asked it for a batch."""
    current: "Pass | None" = None
    is_loaded: bool = False
    """Whether this comes from a stored state, and no pass has counted since."""
    resumed: State | None = None
    """The progress in a loaded state, which the next pass takes up."""
    base_seed: int | None = None
    """What torch draws for its workers: before each pass, or once if they are persistent."""
    lanes: Lanes | None = None
    """Where persistent workers go on from."""
    keeps_workers: bool = False
    """Whether the next pass has the workers of the last."""
    own_states: State | None = None
    """What a loaded state held for the dataset and the sampler, until the next pass begins."""

    def draw_base_seed(self, plan: Plan) -> int:
        if self.base_seed is None or not (plan.workers.persistent or self.resumed):
            self.base_seed = draw_seed(plan.keys.generator)
        return self.base_seed


class Pass:
    """One epoch of one trainer: which batches to ask for, and which were delivered."""

    can_move = True
    """Whether the rest of the pass can be read from other workers."""

    def __init__(self, plan: Plan, epochs: Epochs) -> None:
        self.plan, self.number = plan, epochs.number
        self.seed = 0
        """Every seed of the pass that the trainer chooses is derived from this one."""
        self.base_seed = self.worker_seed = 0
        self.sampler_epoch: int | None = plan.keys.sampler.epoch if plan.keys.is_sharded else None
        self.lanes = _lanes_of(plan, epochs)
        """Set if workers that share nothing read as torch's do. Otherwise each task is seeded."""
        self.log = array.array("I")
        """The delivered indices, in order."""
        self.lost_batches = 0
        self.may_prefetch_more = plan.keys.draws_only_at_first
        self._file_checks = _FILE_CHECKS
        self._has_final_seed = bool(epochs.resumed) or plan.seed is not None
        self.is_exhausted = self.is_complete = False
        self._open: dict[int, Ticket] = {}
        self._again: collections.deque[Ticket] = collections.deque()
        self._tickets: Iterator[Ticket] = iter(())

    def _set_seeds(self, base_seed: int) -> None:
        """Workers get the seeds that torch would give them, unless the user has set `seed`."""
        root = base_seed if self.plan.seed is None else self.plan.seed
        self.base_seed, self.seed = base_seed, mix(root, self.number, self.plan.keys.rank or 0)
        self.worker_seed = base_seed if self.plan.seed is None else self.seed

    def seed_for(self, *purpose: int | str) -> int:
        return mix(self.seed, *purpose)

    def attach(self, feed: Feed) -> None:
        """Tell the hub of the pass, or of what is left of it."""
        feed.begin(checks_files=self._checks_files())

    def _choose_own_seed(self, feed: Feed) -> None:
        if not (self._has_final_seed or self.lanes):
            self.seed = own_seed(self.plan, feed, self.seed)
        self._has_final_seed = True

    def _checks_files(self) -> bool:
        self._file_checks -= 1
        return self._file_checks >= 0

    def read_ahead(self, count: int) -> None:
        """Read the sampler as far as torch would now, without asking for the batches yet."""

    def spares(self) -> Sequence[Any]:
        """The keys from which substitutes are drawn."""
        return ()

    def ticket(self, feed: Feed | None) -> Ticket | None:
        """The next batch to ask for, or None if there is none for now."""
        ticket = self._again.popleft() if self._again else next(self._tickets, None)
        if ticket is None:
            self.is_exhausted = True
            self._check_complete()
        else:
            self._open[ticket.number] = ticket
        return ticket

    def request(self, feed: Feed, ticket: Ticket, collate_seed: int) -> int:
        """Ask the hub for a ticket's batch, and return the id that its answer will have."""
        seeding = self.seed, ticket.position, feed.recipe.seeds_together
        lane: Lane | None = None
        if self.lanes and ticket.is_in_turn:
            ticket.worker = ticket.number % len(self.lanes.states)
            lane = self.lanes.enter(ticket.worker)
        return feed.session.request_fixed(
            ticket.listed(), feed.dump_key, seeding, collate_seed, lane
        )

    def keys_of(self, ticket: Ticket, picked: list[int]) -> list[Any]:
        """The keys of a batch, for a message. `picked` is what the feed chose, if it did."""
        return picked or ([] if ticket.keys is None else ticket.listed())

    def accepts(self, ticket: Ticket, is_empty: bool) -> bool:
        """Whether an answer is for the training loop. If it is not, its ticket is closed."""
        if ticket.is_repeat:
            Pass.settle(self, ticket, b"", delivered=True)
        return not ticket.is_repeat

    def settle(self, ticket: Ticket, indices: bytes, delivered: bool) -> None:
        """Close a ticket. `indices` are those that the feed picked, if it did."""
        self.lost_batches += not delivered
        self._file_checks = 0
        self._open.pop(ticket.number, None)
        if self.lanes and ticket.worker is not None:
            self.lanes.leave(ticket.worker, ticket.lane_state)
        self._check_complete()

    def restart(self) -> None:
        """Hand out the open tickets again, for another feed."""
        self._again = collections.deque([*self._open.values(), *self._again])
        self._open.clear()
        if self.lanes:
            self.lanes.rewind()

    def progress(self) -> tuple[int, int | None]:
        """How many batches were delivered, and how many there are if that is known."""
        raise NotImplementedError

    def saved(self) -> State | None:
        """What a pass of this order needs to deliver the rest of this one."""
        raise NotImplementedError

    def final_places(self) -> list[Place]:
        """Where a stateful sampler, or each worker's stream, is, if the pass has run to its end."""
        return []

    def _check_complete(self) -> None:
        self.is_complete = self.is_exhausted and not self._open and not self._again


def _lanes_of(plan: Plan, epochs: Epochs) -> Lanes | None:
    if not plan.workers.count or plan.is_seeded_by_row or plan.order == "latest":
        return None
    if not (plan.workers.in_order or plan.workers.count == 1 or plan.is_stream):
        # torch then gives a batch to whichever worker is free, so its draws depend on timing.
        return None
    if epochs.resumed:
        # A pass that was shared, or dealt out to other ranks, has none to go on with.
        return Lanes.stored(epochs.resumed["lanes"]) if "lanes" in epochs.resumed else None
    if epochs.lanes and len(epochs.lanes.states) == plan.workers.count:
        return epochs.lanes.next_pass()
    return Lanes([b""] * plan.workers.count, must_restore=False)
