"""The sources over an iterable dataset. Each worker is asked again when its batch is delivered."""

import dataclasses
import itertools
import secrets
from typing import Any

from potluck._frameworks.ranks import own_rank
from potluck._loader.connection import FeedConnection
from potluck._loader.lanes import to_store
from potluck._loader.plan import Plan
from potluck._loader.sources.base import Epochs, Pass, Reader, Ticket
from potluck._loader.sources.inline import InlineStream
from potluck._loader.state import State, pack_position, pack_positions, unpack_position
from potluck._loader.unseeded_stages import why_unrepeatable
from potluck._samples.codec import ANY_OBJECT
from potluck._support.log import count, say
from potluck._support.messages import Lane, Piece, Profile
from potluck._workers.setup import WorkerConfig
from potluck._workers.stateful import StreamPosition, StreamState, Tracker, idle_position
from potluck.errors import InvalidArgument

_iterations = itertools.count()


class StreamPass(Pass):
    """`order="fixed"`: each worker iterates over its own copy of the dataset, as in torch."""

    feed_order = "stream"
    can_move = False

    @classmethod
    def why_not_shared(cls, plan: Plan) -> str | None:
        if not plan.workers.count:
            return (
                "a stream without workers draws from the script's own generators. With "
                "num_workers=1 it can share"
            )
        if plan.workers.executor:
            return "a finite stream shares only with its workers on this host. Leave executor= out"
        return why_unrepeatable(plan.dataset)

    @classmethod
    def profile(cls, plan: Plan) -> Profile:
        return Profile(reads_finite_stream=True, rank=own_rank().number)

    @classmethod
    def worker_config(cls, plan: Plan, seed: int, seeds_as_torch: bool = False) -> WorkerConfig:
        config = super().worker_config(plan, seed, seeds_as_torch)
        if not plan.share:
            return config
        _, number, world_size = own_rank()
        rank, is_persistent = (number, world_size), plan.workers.persistent
        return dataclasses.replace(config, rank=rank, is_persistent=is_persistent)

    @classmethod
    def iterated(cls, plan: Plan) -> object:
        return plan.dataset

    @classmethod
    def own_states(cls, plan: Plan, ended: list[StreamPosition], is_within_pass: bool) -> State:
        if plan.workers.count:
            kept = list(map(pack_position, ended)) if plan.workers.persistent else []
            own = pack_positions({"dataset": idle_position(plan.dataset)})
            return {"workers": kept, **own} if kept else own
        if is_within_pass:
            return {}
        return pack_positions({"iterated": ended[0] if ended else idle_position(plan.dataset)})

    def __init__(self, plan: Plan, epochs: Epochs) -> None:
        super().__init__(plan, epochs)
        self._set_seeds(epochs.draw_base_seed(plan))
        saved = epochs.resumed or {"seed": self.worker_seed, "batches": 0}
        self.seed = self.worker_seed = saved["seed"]
        self._delivered, self._delivered_before = 0, saved["batches"]
        workers = plan.workers.count or 1
        self._positions = self._starting_positions(epochs, saved, workers)
        """Where each worker's stream is, as of the last batch that was delivered from it."""
        self._ended: set[int] = set(saved.get("ended", ()))
        self._next_worker: int = saved.get("next_worker", 0)
        self._is_stateful = "places" in saved or not saved["batches"]
        if "places" in saved:
            self._delivered = saved["batches"]
        elif self._delivered_before:
            say(f"resuming a stream by reading past {count(saved['batches'], 'batch', 'es')}")
        self._numbers, self._iteration = itertools.count(), next(_iterations)
        self._asked_rows = [0] * workers
        self._is_shared = False
        # There is no sampler to read: each ticket is made when its worker's last one is settled.
        self.is_exhausted = True
        for turn in range(plan.workers.prefetch_factor * workers):
            if (worker := (self._next_worker + turn) % workers) not in self._ended:
                self._ask(worker)

    def _starting_positions(
        self, epochs: Epochs, saved: State, workers: int
    ) -> list[StreamPosition]:
        plan, loaded = self.plan, epochs.own_states or {}
        if stored := saved.get("places") or loaded.get("workers"):
            return self._resume_at(list(map(unpack_position, stored)), workers)
        if plan.workers.count and not epochs.keeps_workers:
            return [StreamPosition()] * workers
        # These copies of the dataset go on from where the last pass has left them.
        if "iterated" in loaded:
            return [unpack_position(loaded["iterated"])]
        return (epochs.current and epochs.current.final_positions()) or [StreamPosition()] * workers

    def _resume_at(self, positions: list[StreamPosition], workers: int) -> list[StreamPosition]:
        plan = self.plan
        if len(positions) != workers:
            raise InvalidArgument(
                f"the state has the places of {count(len(positions), 'worker')} in a stateful "
                f"stream, and this loader has num_workers={plan.workers.count}"
            )
        if not plan.workers.count and positions[0].completed_iterations:
            # The stored iteration had ended. Running the trainer's dataset to that end now lets
            # this pass begin a new iteration.
            Tracker.at(plan.dataset, positions[0])
            self.plan = dataclasses.replace(plan, positions=())
        else:
            self.plan = dataclasses.replace(plan, positions=tuple(positions))
        return positions

    def _ask(self, worker: int) -> None:
        self._again.append(Ticket(next(self._numbers), self._asked_rows[worker], worker=worker))
        self._asked_rows[worker] += self.plan.keys.batch_size

    def note_sharing(self) -> None:
        # The lanes stay as torch's. The hub has workers run ahead where that helps another job.
        self._is_shared, self.may_prefetch_more = True, False

    def inline_reader(self) -> Reader:
        return InlineStream(self)

    def collated(
        self, connection: FeedConnection, ticket: Ticket, pieces: list[Piece]
    ) -> list[Any]:
        return ANY_OBJECT.samples_of(pieces) if ticket.is_collated else []

    def note_stream_state(self, connection: FeedConnection, ticket: Ticket, packed: bytes) -> None:
        found = StreamState.unpack(packed)
        ticket.source_state, ticket.is_stateful, ticket.is_collated = found[:3]
        self.why_alone = self.why_alone or found.why_alone
        connection.config_reads |= set(found.config_reads)

    def request(self, connection: FeedConnection, ticket: Ticket, collate_seed: int) -> int:
        assert ticket.worker is not None
        lane = self.lanes.enter(ticket.worker) if self.lanes else Lane(ticket.worker, b"")
        session, rows = connection.session, self.plan.keys.batch_size
        if self._is_shared:
            return session.request_shared_stream(lane, self._iteration, ticket.position, rows)
        return session.request_stream(lane, rows, self._iteration)

    def last_requests(self, connection: FeedConnection) -> dict[int, int]:
        request = connection.session.request_shared_stream
        return {
            request(Lane(worker, b""), self._iteration, rows, 0): worker
            for worker, rows in enumerate(self._asked_rows)
            if self._is_shared and worker not in self._ended
        }

    def accepts(self, ticket: Ticket, is_empty: bool) -> bool:
        if is_empty:
            # This worker has nothing more, so it is not asked again.
            self._note_end(ticket.worker or 0)
            super().settle(ticket, b"", delivered=True)
        elif self._delivered < self._delivered_before:
            self.settle(ticket, b"", delivered=True)
        else:
            return True
        return False

    def settle(self, ticket: Ticket, indices: bytes, delivered: bool) -> None:
        self._delivered += delivered
        worker = ticket.worker or 0
        if delivered:
            self._next_worker = (worker + 1) % len(self._positions)
            self._is_stateful &= ticket.is_stateful
            if ticket.source_state:
                self._positions[worker] = StreamPosition(ticket.source_state)
            elif ticket.is_stateful:
                self._note_end(worker)
        self._ask(worker)
        super().settle(ticket, indices, delivered)

    def _note_end(self, worker: int) -> None:
        if worker not in self._ended:
            self._ended.add(worker)
            state, completed = self._positions[worker]
            self._positions[worker] = StreamPosition(state, completed + 1)

    def progress(self) -> tuple[int, int | None]:
        return self._delivered, None

    def saved(self) -> State | None:
        saved: State = {"seed": self.seed, "batches": max(self._delivered, self._delivered_before)}
        if self.lanes:
            saved["lanes"] = to_store(self.lanes.first_states)
        if self._is_stateful and any(map(any, self._positions)):
            saved["places"] = list(map(pack_position, self._positions))
            saved |= {"ended": sorted(self._ended), "next_worker": self._next_worker}
        return saved

    def final_positions(self) -> list[StreamPosition]:
        has_ended = len(self._ended) == len(self._positions)
        return list(self._positions) if has_ended and self._is_stateful and self._delivered else []


class EndlessPass(StreamPass):
    """`order="latest"`: the next rows of an endless stream that all workers of a feed write."""

    feed_order = "latest"
    is_endless = can_move = True

    @classmethod
    def why_not_shared(cls, plan: Plan) -> None:
        return None

    @classmethod
    def profile(cls, plan: Plan) -> Profile:
        return Profile()

    def __init__(self, plan: Plan, epochs: Epochs) -> None:
        super().__init__(plan, epochs)
        # Trainers that seed torch alike would otherwise fill the feed with the same samples.
        self.seed = secrets.randbits(62)

    def _has_lanes(self) -> bool:
        return False

    def note_sharing(self) -> None:
        pass

    def collated(
        self, connection: FeedConnection, ticket: Ticket, pieces: list[Piece]
    ) -> list[Any]:
        return Pass.collated(self, connection, ticket, pieces)

    def request(self, connection: FeedConnection, ticket: Ticket, collate_seed: int) -> int:
        return connection.session.request_latest(self.plan.keys.batch_size, collate_seed)

    def saved(self) -> None:
        return None
