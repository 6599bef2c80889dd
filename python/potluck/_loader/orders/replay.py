"""`replay=`: the batches of one recorded pass, each made again from its keys and seeds."""

import itertools
from collections.abc import Iterator

from potluck._loader.feed import Feed
from potluck._loader.orders.base import Epochs, Pass, Ticket
from potluck._loader.plan import Plan
from potluck._loader.state import State
from potluck._record.format import RecordedPass
from potluck._workers.failure import Failure
from potluck.errors import PotluckError


class ReplayPass(Pass):
    def __init__(self, plan: Plan, epochs: Epochs, recorded: RecordedPass) -> None:
        super().__init__(plan.under(recorded.layers), epochs)
        self.recorded = recorded
        self.seed, self.worker_seed = recorded.seed, recorded.worker_seed
        self._settled = epochs.resumed["batches"] if epochs.resumed else 0
        self._tickets = self._read(self._settled)

    def _read(self, start: int) -> Iterator[Ticket]:
        for number, origins in itertools.islice(self.recorded.batches(), start, None):
            yield Ticket(number, 0, origins)
        while not self.recorded.is_complete:
            yield Ticket(-1, 0, None)

    def attach(self, feed: Feed) -> None:
        # A collate_fn must see the samples as it saw them then: as they were made, or as copies.
        has_own_task = self.plan.workers.count or feed.recipe.fetches_batches
        feed.begin(fuses=bool(has_own_task) and not self.recorded.was_shared)

    def ticket(self, feed: Feed | None) -> Ticket | None:
        ticket = super().ticket(feed)
        if ticket is None or isinstance(ticket.keys, list):
            return ticket
        # An error is raised in its turn, once the batches before it have been delivered.
        del self._open[ticket.number]
        if self._open:
            self._again.append(ticket)
            return None
        if isinstance(ticket.keys, Failure):
            self.settle(ticket, b"", delivered=False)
            raise ticket.keys.exception()
        raise PotluckError(
            f"the record {self.plan.replay} ends after {self._settled} batches of pass "
            f"{self.recorded.number}: the recorded job was killed there, or left the pass early"
        )

    def request(self, feed: Feed, ticket: Ticket, collate_seed: int) -> int:
        return feed.session.request_recorded(ticket.keys, feed.dump_key, collate_seed)

    def settle(self, ticket: Ticket, indices: bytes, delivered: bool) -> None:
        self._settled += 1
        super().settle(ticket, indices, delivered)

    def progress(self) -> tuple[int, int | None]:
        return self._settled, None

    def saved(self) -> State:
        return {"batches": self._settled}
