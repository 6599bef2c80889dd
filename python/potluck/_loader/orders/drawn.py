"""`order="any"` over a sampler that draws with replacement.

Such draws are interchangeable between jobs with the same weights. So a job in company takes the
feed's next draws, and its sampler only says how many.
"""

from potluck._loader.feed import Feed
from potluck._loader.orders.base import Ticket
from potluck._loader.orders.fixed import FixedPass


class DrawnPass(FixedPass):
    _logs_keys = False

    def attach(self, feed: Feed) -> None:
        self._choose_own_seed(feed)
        has_company = feed.sharing and feed.has_had_company()
        feed.begin(own_order=not has_company, checks_files=self._checks_files())

    def request(self, feed: Feed, ticket: Ticket, collate_seed: int) -> int:
        if feed.sharing and feed.collation != "fused" and feed.has_had_company():
            return feed.session.request_latest(len(ticket.keys), collate_seed)
        return super().request(feed, ticket, collate_seed)
