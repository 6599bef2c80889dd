"""What all sources have in common. A batch counts as delivered only when `next()` returns it."""

import array
import collections
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from potluck._loader.base import HAS_TORCH
from potluck._loader.connection import FeedConnection
from potluck._loader.index_map import IndexMap
from potluck._loader.indices import Indices
from potluck._loader.keys import draw_seed
from potluck._loader.lanes import Lanes
from potluck._loader.pass_seeds import own_seed
from potluck._loader.plan import Plan
from potluck._loader.state import State
from potluck._random.seeding import mix
from potluck._samples.codec import ANY_OBJECT
from potluck._support.messages import Origin, Piece, Profile
from potluck._workers.setup import WorkerConfig
from potluck._workers.stateful import StreamPosition

# A pass that finds a changed file begins again. A file that changes all the time must not stop it.
_FILE_CHECKS = 3


@dataclass
class Ticket:
    """One batch to ask for."""

    number: int
    position: int = 0
    """How many samples come before it in the sampler's order, or in its worker's stream."""
    keys: Any = ()
    """What a sampler gave. Where the hub picks the samples, only their count matters."""
    check: int = 0
    """A checksum of the sampler's indices up to and including these."""
    slots: Indices | None = None
    """Under `order="any"`, the slots of those keys."""
    is_stateful: bool = False
    is_collated: bool = False
    """For a finite stream, whether its worker has sent a batch and not rows."""
    source_state: bytes | None = None
    """The state of a stateful sampler or stream after this batch, unless it ended within it."""
    worker: int | None = None
    """The worker in whose lane it is, if it is in one."""
    lane_state: bytes = b""
    is_in_turn: bool = True
    """False for a batch that a resumed pass makes up for, after its lane has moved past it."""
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


class Reader(Protocol):
    def next(self, timeout: float) -> Delivery | None:
        """The pass's next batch, or None at its end."""


class Pass:
    """One epoch of one trainer: which batches to ask for, and which were delivered."""

    feed_order = "fixed"
    """Only trainers whose sources have the same one meet in a feed."""
    is_endless = False
    """True for a stream without an end. Its rows cannot be made again, so nothing audits them."""
    can_move = True
    """Whether other workers can read the rest of the pass, if one dies."""

    @classmethod
    def plan_for_pass(cls, plan: Plan, known: IndexMap | None) -> Plan:
        """The plan of one pass. `known` is the last pass's index map, which may be used again."""
        return plan

    @classmethod
    def why_not_shared(cls, plan: Plan) -> str | None:
        """An objection that needs no fingerprint and no probe."""
        return None

    @classmethod
    def feed_parts(cls, plan: Plan) -> dict[str, str]:
        """What jobs must have in common to share, beside their fingerprint."""
        return {}

    @classmethod
    def profile(cls, plan: Plan) -> Profile:
        """What a shared feed's hub must know to pick this source's rows and to audit them."""
        return Profile()

    @classmethod
    def key_period(cls, plan: Plan) -> int:
        """See `Recipe.period`."""
        return 0

    @classmethod
    def probe_keys(cls, plan: Plan, count: int) -> list[int]:
        """Up to `count` keys that the probe may read."""
        return []

    @classmethod
    def iterated(cls, plan: Plan) -> object:
        """The sampler or the stream that a pass iterates over. It may have a state of its own."""
        raise NotImplementedError

    @classmethod
    def own_states(cls, plan: Plan, ended: list[StreamPosition], is_within_pass: bool) -> State:
        """The states of the dataset and the sampler that outlast a pass, for a checkpoint.

        `ended` holds the last pass's final positions. Within a pass, its progress has them.
        """
        raise NotImplementedError

    @classmethod
    def worker_config(cls, plan: Plan, seed: int, seeds_as_torch: bool = False) -> WorkerConfig:
        count, pid = plan.workers.count, os.getpid()
        return WorkerConfig(0, count, seed, pid, HAS_TORCH, cls.is_endless, seeds_as_torch)

    def __init__(self, plan: Plan, epochs: Epochs) -> None:
        self.plan, self.number = plan, epochs.number
        self.seed = 0
        """Every seed of the pass that the trainer chooses is derived from this one."""
        self.base_seed = self.worker_seed = 0
        self.sampler_epoch: int | None = plan.keys.sampler.epoch if plan.keys.is_sharded else None
        self.lanes = self._starting_lanes(epochs) if self._has_lanes() else None
        """Set if workers that share nothing read as torch's do. Otherwise each task is seeded."""
        self.log = array.array("I")
        """The delivered indices, in order."""
        self.lost_batches = 0
        self.why_alone: str | None = None
        """Set if a worker has found that its stream cannot be shared after all."""
        self.may_prefetch_more = plan.keys.draws_only_at_first
        """True if asking for more batches ahead than torch does cannot change a random draw."""
        self._file_checks = _FILE_CHECKS
        """How often it may still have the feed's files checked. A delivery ends the checking."""
        self._has_final_seed = bool(epochs.resumed) or plan.seed is not None
        self.is_exhausted = self.is_complete = False
        self._open: dict[int, Ticket] = {}
        """The tickets that were handed out and are not settled, by their number."""
        self._again: collections.deque[Ticket] = collections.deque()
        """Tickets to hand out before any new one."""
        self._tickets: Iterator[Ticket] = iter(())

    def _has_lanes(self) -> bool:
        return bool(self.plan.workers.count) and not self.plan.is_seeded_by_row

    def _starting_lanes(self, epochs: Epochs) -> Lanes | None:
        if epochs.resumed:
            # A stored pass has no lanes if it was shared, or was divided among other ranks.
            return Lanes.stored(epochs.resumed["lanes"]) if "lanes" in epochs.resumed else None
        if epochs.lanes and len(epochs.lanes.states) == self.plan.workers.count:
            return epochs.lanes.next_pass()
        return Lanes([b""] * self.plan.workers.count, must_restore=False)

    def _set_seeds(self, base_seed: int) -> None:
        """Workers get the seeds that torch would give them, unless the user has set `seed`."""
        root = base_seed if self.plan.seed is None else self.plan.seed
        self.base_seed, self.seed = base_seed, mix(root, self.number, self.plan.keys.rank or 0)
        self.worker_seed = base_seed if self.plan.seed is None else self.seed

    def note_sharing(self) -> None:
        """The pass reads from a shared feed, in which any worker may make any of its rows."""
        self.lanes = None

    def seed_for(self, *purpose: int | str) -> int:
        return mix(self.seed, *purpose)

    def attach(self, connection: FeedConnection) -> None:
        """Tell the hub of the pass, or of what is left of it."""
        connection.begin(checks_files=self._checks_files())

    def _choose_own_seed(self, connection: FeedConnection) -> None:
        """The seed is chosen once, and stays if the pass moves to another feed."""
        if not (self._has_final_seed or self.lanes):
            self.seed = own_seed(self.plan, connection, self.seed)
        self._has_final_seed = True

    def _checks_files(self) -> bool:
        self._file_checks -= 1
        return self._file_checks >= 0

    def inline_reader(self) -> Reader:
        """What prepares the pass's batches in the trainer's own process."""
        raise NotImplementedError

    def may_prefetch(self) -> bool:
        """Whether a batch may be asked for before the training loop wants it."""
        return True

    def why_order_is_kept(self) -> str | None:
        """Set if the user may not know that the loader could share more with order="any"."""
        return None

    def workers_draw_alike(self) -> bool:
        """True if several workers give the same augmentations, which the user should hear of."""
        return False

    def read_ahead(self, count: int) -> None:
        """Read the sampler as far as torch would now, without asking for the batches yet."""

    def spares(self) -> Sequence[Any]:
        """The keys from which substitutes are drawn."""
        return ()

    def ticket(self, connection: FeedConnection | None) -> Ticket | None:
        """The next batch to ask for, or None if there is none for now."""
        ticket = self._again.popleft() if self._again else next(self._tickets, None)
        if ticket is None:
            self.is_exhausted = True
            self._check_complete()
        else:
            self._open[ticket.number] = ticket
        return ticket

    def request(self, connection: FeedConnection, ticket: Ticket, collate_seed: int) -> int:
        """Ask the hub for a ticket's batch, and return the id that its answer will have."""
        raise NotImplementedError

    def keys_of(self, ticket: Ticket, picked: list[int]) -> list[Any]:
        """The keys of a batch, for a message. `picked` is what the feed chose, if it did."""
        return picked or list(ticket.listed())

    def collated(
        self, connection: FeedConnection, ticket: Ticket, pieces: list[Piece]
    ) -> list[Any]:
        """A list of just the batch if a worker has collated it, and otherwise an empty list."""
        return [] if connection.collation == "rows" else ANY_OBJECT.samples_of(pieces)

    def note_stream_state(self, connection: FeedConnection, ticket: Ticket, packed: bytes) -> None:
        """Take in what the worker of a finite stream has sent with a batch."""

    def last_requests(self, connection: FeedConnection) -> dict[int, int]:
        """Ask for what else persistent workers must do before their lanes' states are torch's, as
        the pass is abandoned. Returns the worker of each request."""
        return {}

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
        """Hand out the open tickets again, because their requests are void."""
        self._again = collections.deque([*self._open.values(), *self._again])
        self._open.clear()
        if self.lanes:
            self.lanes.rewind()

    def progress(self) -> tuple[int, int | None]:
        """How many batches were delivered, and how many there are if that is known."""
        raise NotImplementedError

    def saved(self) -> State | None:
        """What a pass of this source needs to deliver the rest of this one."""
        raise NotImplementedError

    def final_positions(self) -> list[StreamPosition]:
        """Where a stateful sampler, or each worker's stream, is, if the pass has run to its end."""
        return []

    def _check_complete(self) -> None:
        self.is_complete = self.is_exhausted and not self._open and not self._again
