"""`replay=`: the batches of one recorded pass, each made again from its keys and seeds."""

import itertools
from dataclasses import replace

from potluck._loader.connection import FeedConnection
from potluck._loader.index_map import peel
from potluck._loader.plan import Plan
from potluck._loader.sources.base import Epochs, Ticket
from potluck._loader.sources.indexed import IndexedPass
from potluck._loader.state import State
from potluck._record.format import RecordedBatch, RecordedPass
from potluck._workers.failure import Failure
from potluck.errors import InvalidArgument, PotluckError


class ReplayPass(IndexedPass):
    def __init__(self, plan: Plan, epochs: Epochs, recorded: RecordedPass) -> None:
        super().__init__(_under(plan, recorded.layers), epochs)
        self.recorded = recorded
        self.seed, self.worker_seed = recorded.seed, recorded.worker_seed
        self._settled = epochs.resumed["batches"] if epochs.resumed else 0
        self._entries = itertools.islice(recorded.batches(), self._settled, None)
        self._upcoming = next(self._entries, None)

    def attach(self, connection: FeedConnection) -> None:
        # A collate_fn must get what it got in the recorded job: the dataset's own objects if one
        # task fetched and collated, and otherwise copies.
        has_own_task = self.plan.workers.count or connection.recipe.fetches_batches
        connection.begin(fuses=bool(has_own_task) and not self.recorded.was_shared)

    def ticket(self, connection: FeedConnection | None) -> Ticket | None:
        if not self._again and isinstance(self._upcoming, RecordedBatch):
            self._again.append(Ticket(self._upcoming.number, keys=self._upcoming.origins))
            self._upcoming = next(self._entries, None)
        if self._again or (self._upcoming is None and self.recorded.is_complete):
            return super().ticket(connection)
        # An error is raised in its turn, once the batches before it have been delivered.
        if self._open:
            return None
        if isinstance(failure := self._upcoming, Failure):
            self._settled, self._upcoming = self._settled + 1, next(self._entries, None)
            raise failure.exception()
        raise PotluckError(
            f"the record {self.plan.replay} ends after {self._settled} batches of pass "
            f"{self.recorded.number}: the recorded job was killed there, or left the pass early"
        )

    def request(self, connection: FeedConnection, ticket: Ticket, collate_seed: int) -> int:
        dump_key = connection.recipe.codec.dump_key
        return connection.session.request_recorded(ticket.keys, dump_key, collate_seed)

    def settle(self, ticket: Ticket, indices: bytes, delivered: bool) -> None:
        self._settled += 1
        super().settle(ticket, indices, delivered)

    def progress(self) -> tuple[int, int | None]:
        return self._settled, None

    def saved(self) -> State:
        return {"batches": self._settled}


def _under(plan: Plan, layers: int) -> Plan:
    """The plan for the dataset that lies under so many subsets."""
    dataset = plan.dataset
    for _ in range(layers):
        if not (layer := peel(dataset)):
            raise InvalidArgument("the record is that of a subset, and this dataset is none")
        dataset = layer[0]
    return replace(plan, dataset=dataset, whole=plan.dataset, layers=layers)
