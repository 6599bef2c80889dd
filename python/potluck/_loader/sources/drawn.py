"""`order="any"` over a sampler that draws with replacement.

Such draws are interchangeable between jobs with the same weights. So a job in company takes the
feed's next draws, and its sampler only says how many.
"""

import hashlib

from potluck._loader.connection import FeedConnection
from potluck._loader.plan import Plan
from potluck._loader.sources.base import Ticket
from potluck._loader.sources.fixed import FixedPass
from potluck._support.messages import Profile


class DrawnPass(FixedPass):
    feed_order = "drawn"
    _logs_keys = False

    @classmethod
    def feed_parts(cls, plan: Plan) -> dict[str, str]:
        weights = hashlib.blake2b(plan.keys.weights().data, digest_size=16).hexdigest()
        return {"length": str(plan.keys.span or 0), "sampler.weights": f"#{weights}"}

    @classmethod
    def profile(cls, plan: Plan) -> Profile:
        samples, weights = plan.keys.span or 0, plan.keys.weights()
        return super().profile(plan)._replace(samples=samples, weights=weights, is_shuffled=True)

    def attach(self, connection: FeedConnection) -> None:
        self._choose_own_seed(connection)
        has_company = connection.sharing and connection.has_had_company()
        connection.begin(own_order=not has_company, checks_files=self._checks_files())

    def request(self, connection: FeedConnection, ticket: Ticket, collate_seed: int) -> int:
        if connection.sharing and connection.collation != "fused" and connection.has_had_company():
            return connection.session.request_latest(len(ticket.keys), collate_seed)
        return super().request(connection, ticket, collate_seed)
