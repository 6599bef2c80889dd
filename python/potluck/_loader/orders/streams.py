"""The orders of an iterable dataset. Each worker is asked again when its batch is delivered."""

import itertools
import secrets

from potluck._loader.feed import Feed
from potluck._loader.orders.base import Epochs, Pass, Ticket
from potluck._loader.plan import Plan
from potluck._loader.state import State
from potluck._log import count, say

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
        if self._delivered_before:
            say(f"resuming a stream by reading past {count(saved['batches'], 'batch', 'es')}")
        self._numbers, self._stream = itertools.count(), next(_stream_numbers)
        self.is_exhausted = True
        for _ in range(plan.workers.prefetch_factor):
            for worker in range(plan.workers.count or 1):
                self._ask(worker)

    def _ask(self, worker: int) -> None:
        self._again.append(Ticket(next(self._numbers), worker, None))

    def request(self, feed: Feed, ticket: Ticket, collate_seed: int) -> int:
        return feed.session.request_stream(ticket.position, self.plan.keys.batch_size, self._stream)

    def accepts(self, ticket: Ticket, is_empty: bool) -> bool:
        if is_empty:
            # This worker has nothing more, so it is not asked again.
            super().settle(ticket, b"", delivered=True)
        elif self._delivered < self._delivered_before:
            self.settle(ticket, b"", delivered=True)
        else:
            return True
        return False

    def settle(self, ticket: Ticket, indices: bytes, delivered: bool) -> None:
        self._delivered += delivered
        self._ask(ticket.position)
        super().settle(ticket, indices, delivered)

    def progress(self) -> tuple[int, int | None]:
        return self._delivered, None

    def saved(self) -> State | None:
        return {"seed": self.seed, "batches": max(self._delivered, self._delivered_before)}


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
