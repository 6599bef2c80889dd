"""The orders of an iterable dataset. Each worker is asked again when its batch is delivered."""

import dataclasses
import itertools
import secrets

from potluck._loader.feed import Feed
from potluck._loader.lanes import to_store
from potluck._loader.orders.base import Epochs, Pass, Ticket
from potluck._loader.plan import Plan
from potluck._loader.state import State, pack_place, unpack_place
from potluck._support.log import count, say
from potluck._support.messages import Lane
from potluck._workers.stateful import Place, Tracker
from potluck.errors import InvalidArgument

_stream_numbers = itertools.count(1)


class StreamPass(Pass):
    """`order="fixed"`: each worker iterates over its own copy of the dataset, as in torch."""

    can_move = False

    def __init__(self, plan: Plan, epochs: Epochs) -> None:
        super().__init__(plan, epochs)
        self._set_seeds(epochs.draw_base_seed(plan))
        saved = epochs.resumed or {"seed": self.worker_seed, "batches": 0}
        self.seed = self.worker_seed = saved["seed"]
        self._delivered, self._delivered_before = 0, saved["batches"]
        workers = plan.workers.count or 1
        self._places = self._starting_places(epochs, saved, workers)
        """Where each worker's stream is, as of the last batch that was delivered from it."""
        self._ended: set[int] = set(saved.get("ended", ()))
        self._next_worker: int = saved.get("next_worker", 0)
        self._is_stateful = "places" in saved or not saved["batches"]
        if "places" in saved:
            self._delivered = saved["batches"]
        elif self._delivered_before:
            say(f"resuming a stream by reading past {count(saved['batches'], 'batch', 'es')}")
        self._numbers, self._stream = itertools.count(), next(_stream_numbers)
        self.is_exhausted = True
        for turn in range(plan.workers.prefetch_factor * workers):
            if (worker := (self._next_worker + turn) % workers) not in self._ended:
                self._ask(worker)

    def _starting_places(self, epochs: Epochs, saved: State, workers: int) -> list[Place]:
        plan, loaded = self.plan, epochs.own_states or {}
        if stored := saved.get("places") or loaded.get("workers"):
            return self._resume_at(list(map(unpack_place, stored)), workers)
        if plan.workers.count and not epochs.keeps_workers:
            return [Place()] * workers
        # These copies of the dataset go on from where the last pass has left them.
        if "iterated" in loaded:
            return [unpack_place(loaded["iterated"])]
        return (epochs.current and epochs.current.final_places()) or [Place()] * workers

    def _resume_at(self, places: list[Place], workers: int) -> list[Place]:
        plan = self.plan
        if len(places) != workers:
            raise InvalidArgument(
                f"the state has the places of {count(len(places), 'worker')} in a stateful "
                f"stream, and this loader has num_workers={plan.workers.count}"
            )
        if not plan.workers.count and places[0].ends:
            # The trainer's own dataset is taken past its end here, and then iterated afresh.
            Tracker.at(plan.dataset, places[0])
            self.plan = dataclasses.replace(plan, places=())
        else:
            self.plan = dataclasses.replace(plan, places=tuple(places))
        return places

    def _ask(self, worker: int) -> None:
        self._again.append(Ticket(next(self._numbers), 0, None, worker=worker))

    def request(self, feed: Feed, ticket: Ticket, collate_seed: int) -> int:
        assert ticket.worker is not None
        lane = self.lanes.enter(ticket.worker) if self.lanes else Lane(ticket.worker, b"")
        return feed.session.request_stream(lane, self.plan.keys.batch_size, self._stream)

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
            self._next_worker = (worker + 1) % len(self._places)
            self._is_stateful &= ticket.is_stateful
            if ticket.mark:
                self._places[worker] = Place(ticket.mark)
            elif ticket.is_stateful:
                self._note_end(worker)
        self._ask(worker)
        super().settle(ticket, indices, delivered)

    def _note_end(self, worker: int) -> None:
        if worker not in self._ended:
            self._ended.add(worker)
            self._places[worker] = self._places[worker]._replace(ends=self._places[worker].ends + 1)

    def progress(self) -> tuple[int, int | None]:
        return self._delivered, None

    def saved(self) -> State | None:
        saved: State = {"seed": self.seed, "batches": max(self._delivered, self._delivered_before)}
        if self.lanes:
            saved["lanes"] = to_store(self.lanes.first_states)
        if self._is_stateful and any(map(any, self._places)):
            saved["places"] = list(map(pack_place, self._places))
            saved |= {"ended": sorted(self._ended), "next_worker": self._next_worker}
        return saved

    def final_places(self) -> list[Place]:
        has_ended = len(self._ended) == len(self._places)
        return list(self._places) if has_ended and self._is_stateful and self._delivered else []


class LatestPass(StreamPass):
    """`order="latest"`: the next rows of an endless stream that all workers of a feed write."""

    can_move = True

    def __init__(self, plan: Plan, epochs: Epochs) -> None:
        super().__init__(plan, epochs)
        # Trainers that seed torch alike would otherwise fill the feed with the same samples.
        self.seed = secrets.randbits(62)

    def request(self, feed: Feed, ticket: Ticket, collate_seed: int) -> int:
        return feed.session.request_latest(self.plan.keys.batch_size, collate_seed)

    def saved(self) -> None:
        return None
