"""What the sources over a map-style dataset have in common."""

import numpy as np

from potluck._loader import base
from potluck._loader.connection import FeedConnection
from potluck._loader.indices import Indices
from potluck._loader.plan import Plan
from potluck._loader.sources.base import Pass, Reader, Ticket
from potluck._loader.sources.inline import InlineRows
from potluck._loader.state import State, pack_positions
from potluck._support.messages import Profile
from potluck._workers.stateful import StreamPosition, idle_position

_AUDIT_KEYS = 256


class IndexedPass(Pass):
    @classmethod
    def profile(cls, plan: Plan) -> Profile:
        samples = len(plan.index_map.keys) if plan.index_map else base.length_of(plan.dataset)
        return Profile(is_audited=True, audit_keys=_audit_keys(plan), audit_limit=samples or None)

    @classmethod
    def probe_keys(cls, plan: Plan, count: int) -> list[int]:
        own = plan.index_map.keys if plan.index_map else range(base.length_of(plan.dataset) or 0)
        places = {step * (len(own) - 1) // max(count - 1, 1) for step in range(count)}
        return [int(own[place]) for place in sorted(places)] if len(own) else []

    @classmethod
    def iterated(cls, plan: Plan) -> object:
        return plan.keys.innermost

    @classmethod
    def own_states(cls, plan: Plan, ended: list[StreamPosition], is_within_pass: bool) -> State:
        positions = {"dataset": idle_position(plan.dataset)}
        if not is_within_pass:
            positions["iterated"] = ended[0] if ended else idle_position(plan.keys.innermost)
        return pack_positions(positions)

    def _has_lanes(self) -> bool:
        # Out of order, torch gives a batch to whichever worker is free, so its draws vary.
        workers = self.plan.workers
        return super()._has_lanes() and (workers.in_order or workers.count == 1)

    def inline_reader(self) -> Reader:
        return InlineRows(self)

    def may_prefetch(self) -> bool:
        # Without workers torch reads the sampler one batch at a time, and some samplers show that.
        return bool(self.plan.workers.count) or self.may_prefetch_more

    def workers_draw_alike(self) -> bool:
        return bool(self.lanes and self.lanes.repeats_draws())

    def request(self, connection: FeedConnection, ticket: Ticket, collate_seed: int) -> int:
        recipe, lane = connection.recipe, None
        if self.lanes and ticket.is_in_turn:
            ticket.worker = ticket.number % len(self.lanes.states)
            lane = self.lanes.enter(ticket.worker)
        # Under `seed=` a batch must not depend on the batch sizes of other jobs.
        takes_any_batch = recipe.splits_batches and self.plan.seed is None and not lane
        seeding = self.seed, ticket.position, recipe.seeds_together, takes_any_batch
        return connection.session.request_fixed(
            ticket.listed(), recipe.codec.dump_key, seeding, collate_seed, lane
        )


def _audit_keys(plan: Plan) -> list[int]:
    """Random keys that the job may read. There are none for a sampler of the user's own, since it
    might avoid some keys on purpose."""
    own: Indices | None = None
    if plan.index_map:
        own = plan.index_map.keys
    elif len(weights := plan.keys.weights()):
        own = np.flatnonzero(weights).astype(np.uint32)
    count = (plan.keys.span or 0) if own is None else len(own)
    places = np.random.default_rng().choice(count, min(count, _AUDIT_KEYS), replace=False)
    keys: list[int] = (places if own is None else own[places]).tolist()
    return keys
