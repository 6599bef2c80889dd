"""`order="any"`: each index once, in the order that is cheapest for the feed.

A job that has never had company asks for its sampler's order with its own seeds, so that a seeded
run repeats. From then on the hub chooses both. If the job kept its own seeds, it could repeat an
augmentation that it has already received from another job with the same seed.
"""

import array
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from potluck._loader.connection import FeedConnection
from potluck._loader.index_map import IndexMap, Integers, peel, places_in
from potluck._loader.indices import Indices, from_bitmap, is_among, shuffled, to_bitmap, without
from potluck._loader.plan import Plan
from potluck._loader.sources.base import Epochs, Ticket
from potluck._loader.sources.indexed import IndexedPass
from potluck._loader.state import State, pack, unpack
from potluck._random.seeding import mix
from potluck._support.messages import Profile
from potluck.errors import InvalidArgument


class AnyPass(IndexedPass):
    feed_order = "any"

    @classmethod
    def plan_for_pass(cls, plan: Plan, known: IndexMap | None) -> Plan:
        """Subsets are looked through anew for each pass, since a script may change them."""
        on_base, keys = plan, None
        if plan.keys.is_subset_shuffle:
            keys = places_in(plan.dataset, plan.keys.sampler.indices)
            if keys is None:
                raise InvalidArgument("order='any' needs a sampler of indices into the dataset")
        # A Flight client reads all of a feed's dataset, so across hosts that must be the user's.
        if plan.share and not plan.share.endpoint:
            on_base, keys = _under_subsets(plan, keys)
        if keys is None:
            return plan
        index_map = IndexMap.of(keys, len(on_base.dataset), known)
        if index_map.fits:
            return replace(on_base, index_map=index_map)
        if plan.keys.is_subset_shuffle:
            raise InvalidArgument("the sampler repeats an index too often for order='any'")
        return plan

    @classmethod
    def key_period(cls, plan: Plan) -> int:
        """The length of the dataset under all subsets, which is the same for the whole feed."""
        return plan.index_map.length if plan.index_map else plan.keys.span or 0

    @classmethod
    def feed_parts(cls, plan: Plan) -> dict[str, str]:
        return {"length": str(cls.key_period(plan))}

    @classmethod
    def profile(cls, plan: Plan) -> Profile:
        length, ids = cls.key_period(plan), plan.index_map.ids if plan.index_map else None
        return super().profile(plan)._replace(samples=length, map=ids, is_shuffled=True)

    def __init__(self, plan: Plan, epochs: Epochs) -> None:
        super().__init__(plan, epochs)
        self._set_seeds(epochs.draw_base_seed(plan))
        keys, previous = plan.keys, epochs.current
        if epochs.resumed:
            indices = from_bitmap(unpack(epochs.resumed["undelivered"]))
            # Positions count from 0 again, so the old seed would repeat its augmentations.
            self.seed = mix(epochs.resumed["seed"], "resumed", len(indices))
            indices = shuffled(indices, self.seed)
        else:
            indices = keys.uniform_indices()
        if keys.drop_last:
            indices = indices[: len(indices) - len(indices) % keys.batch_size]
        self._padding = 0 if epochs.resumed else keys.own_padding
        """How many of the last indices are padding, which another rank reads too. They are served
        last, so that Accelerate can drop them from the metrics."""
        self._urgent = 0
        """How many of the indices an abandoned pass left out. They are served first."""
        if isinstance(previous, AnyPass) and not previous.is_complete:
            overdue = is_among(indices, previous._overdue())
            overdue[len(indices) - self._padding :] = False
            indices = np.concatenate([indices[overdue], indices[~overdue]])
            self._urgent = int(overdue.sum())
        self._spares: Any = ()
        if plan.skips_errors:
            slots = indices
            if epochs.resumed and keys.is_sharded:
                slots = np.fromiter(keys.sampler, np.uint32)
            elif epochs.resumed:
                slots = np.arange(keys.span or len(keys.sampler), dtype=np.uint32)
            self._spares = self._keys(slots)
        self.may_prefetch_more = True
        self._indices, self._lost = indices, array.array("I")
        self._numbers = itertools.count()
        self._hub_picks = False
        """Whether the hub picks the indices and the seeds."""
        self._list_pending()

    def spares(self) -> Sequence[Any]:
        return self._spares  # type: ignore[no-any-return]

    def restart(self) -> None:
        super().restart()
        self._again.clear()
        self._list_pending()

    def _list_pending(self) -> None:
        self.is_exhausted = False
        pending, size = self._pending(self._indices), self.plan.keys.batch_size
        done, keys = len(self._indices) - len(pending), self._keys(pending)
        self._tickets = (
            Ticket(number, done + at, keys[at : at + size], slots=pending[at : at + size])
            for at, number in zip(range(0, len(pending), size), self._numbers, strict=False)
        )

    def _keys(self, slots: Indices) -> Indices:
        return self.plan.index_map.keys[slots] if self.plan.index_map else slots

    def _ranks(self, slots: Indices) -> Indices:
        return self.plan.index_map.ranks[slots] if self.plan.index_map else slots

    def _slots(self, ranks: Indices) -> Indices:
        return self.plan.index_map.slots[ranks] if self.plan.index_map else ranks

    def attach(self, connection: FeedConnection) -> None:
        self._hub_picks = bool(connection.sharing) and connection.has_had_company()
        edges = [self._urgent, len(self._indices) - self._padding]
        stages = np.split(self._indices, edges) if self._hub_picks else []
        needs = [to_bitmap(self._ranks(self._pending(stage))) for stage in stages]
        self._choose_own_seed(connection)
        connection.begin(needs, not self._hub_picks, checks_files=self._checks_files())

    def ticket(self, connection: FeedConnection | None) -> Ticket | None:
        if (
            connection
            and connection.sharing
            and not self._hub_picks
            and connection.has_had_company()
        ):
            # The batches that are under way arrive first, so that none is prepared in vain.
            if self._open:
                return None
            # The window's rows are new to this pass, and so their files are still to be checked.
            self._file_checks = 1
            self.attach(connection)
        return super().ticket(connection)

    def request(self, connection: FeedConnection, ticket: Ticket, collate_seed: int) -> int:
        if self._hub_picks:
            return connection.session.request_any(len(ticket.keys), collate_seed)
        return super().request(connection, ticket, collate_seed)

    def keys_of(self, ticket: Ticket, picked: list[int]) -> list[Any]:
        return super().keys_of(ticket, self._keys(self._slots(np.array(picked, "I"))).tolist())

    def settle(self, ticket: Ticket, indices: bytes, delivered: bool) -> None:
        slots = self._slots(np.frombuffer(indices, np.uint32)) if indices else ticket.slots
        assert slots is not None
        (self.log if delivered else self._lost).frombytes(slots.tobytes())
        super().settle(ticket, indices, delivered)
        self.is_complete |= len(self.log) + len(self._lost) == len(self._indices)

    def progress(self) -> tuple[int, int | None]:
        size = self.plan.keys.batch_size
        return -(-len(self.log) // size), -(-len(self._indices) // size)

    def saved(self) -> State:
        return {"seed": self.seed, "undelivered": pack(to_bitmap(without(self._indices, self.log)))}

    def _pending(self, indices: Indices) -> Indices:
        return without(indices, self.log + self._lost)

    def _overdue(self) -> Indices:
        urgent = self._pending(self._indices[: self._urgent])
        return urgent if len(urgent) else self._pending(self._indices)


def _under_subsets(plan: Plan, keys: Integers | None) -> tuple[Plan, Integers | None]:
    """The plan for the dataset under all subsets, and what `keys` come to in that dataset."""
    whole = plan.dataset
    while layer := peel(plan.dataset):
        inner, indices = layer
        if keys is None and (plan.keys.span or 0) > len(indices):
            break
        keys = indices if keys is None else indices[keys]
        plan = replace(plan, dataset=inner, whole=whole, layers=plan.layers + 1)
    return plan, keys
