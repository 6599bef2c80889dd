"""What a loader keeps between its passes. It holds no reference to the loader itself."""

import dataclasses
import os
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from potluck import _native
from potluck._loader import arguments, base, state
from potluck._loader.connection import History
from potluck._loader.identity import identify
from potluck._loader.index_map import IndexMap
from potluck._loader.lanes import Lanes, to_store
from potluck._loader.membership import Membership
from potluck._loader.plan import Plan
from potluck._loader.recording import Recorder, Replayer
from potluck._loader.sources import source_of
from potluck._loader.sources.base import Epochs, Pass
from potluck._loader.state import State, pack, unpack, unpack_position
from potluck._loader.stats import Positions, Stats
from potluck._support.log import warn
from potluck._support.messages import Profile
from potluck._workers.stateful import Tracker

# A loader without workers appears in `top` once it has been read for this long.
_SHOWN_AFTER_SECONDS = 0.5


class Engine:
    def __init__(self, given: Mapping[str, Any], identity: State | None = None) -> None:
        self._given, self.plan = given, arguments.resolve(given)
        self._batching = _batching(given)
        self._identity = identity or identify(self.plan.dataset, self.plan.vouched)
        self.recorder = Recorder(self.plan) if self.plan.record else None
        self.replayer = Replayer(self.plan) if self.plan.replay else None
        self.epochs = Epochs()
        self._opened: weakref.ref[Pass] | None = None
        self._resumed_order = self.plan.order
        self.counts = Stats()
        self.loop_stats = _native.LoopStats()
        self._membership, self._pid = Membership(), os.getpid()
        self._positions: Positions | None = None
        self._index_map: IndexMap | None = None
        self._has_warned_of_epoch = False
        self.reported_length: int | None = None
        """The length of a stream, once the user has asked for it."""
        self.is_read_ahead: Callable[[], bool] | None = None
        """Returns True while a framework reads one batch ahead of its training step."""
        self._inline_since: float | None = None
        self._inline_session: _native.Session | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self._given, self._identity)

    def follow(self, given: Mapping[str, Any]) -> Plan:
        """The plan is resolved again only if the script has changed the loader or its batching."""
        batching = _batching(given)
        pairs = zip(
            [*given.values(), *batching], [*self._given.values(), *self._batching], strict=True
        )
        if any(value is not known for value, known in pairs):
            self._given, self._batching, self.plan = given, batching, arguments.resolve(given)
        return self.plan

    def refreshed_plan(self) -> Plan:
        return self.follow(self._given)

    @property
    def membership(self) -> Membership:
        if self._pid != os.getpid():
            # A forked child is a trainer of its own.
            self._membership, self._pid = Membership(), os.getpid()
        return self._membership

    def set_epoch(self, number: int, listeners: list[Any]) -> None:
        if number != self.epochs.number:
            self.epochs.number, self.epochs.resumed = number, None
        for listener in listeners:
            if hasattr(listener, "set_epoch"):
                listener.set_epoch(number)

    def open(self, plan: Plan, earlier: Pass | None) -> Pass:
        """Begin a pass. It uses up an epoch's number only once `count` is called.

        `earlier` is the last pass of the same persistent workers, if there is one.
        """
        epochs = self.epochs
        epochs.keeps_workers = bool(earlier)
        if not epochs.is_loaded:
            epochs.base_seed, epochs.lanes = (
                earlier.base_seed if earlier else None,
                earlier.lanes if earlier else None,
            )
        if resumed := epochs.resumed:
            plan = _for_the_rest(plan, resumed, self._resumed_order)
            if plan.keys.is_sharded and resumed["sampler_epoch"] is not None:
                plan.keys.sampler.set_epoch(resumed["sampler_epoch"])
        if self.replayer:
            opened: Pass = self.replayer.begin(plan, epochs)
        else:
            source = source_of(plan)
            opened = source(source.plan_for_pass(plan, self._index_map), epochs)
        self._index_map, self._opened = opened.plan.index_map, weakref.ref(opened)
        return opened

    def count(self, begun: Pass) -> None:
        """Make a pass the current one, now that the loop has asked it for a batch."""
        epochs, keys, last = self.epochs, begun.plan.keys, self.epochs.current
        if keys.is_sharded and keys.sampler.shuffle and last and last.is_complete:
            # A loader with workers has read its sampler already.
            epoch = begun.sampler_epoch if begun.plan.workers.count else keys.sampler.epoch
            if epoch == last.sampler_epoch and not self._has_warned_of_epoch:
                self._has_warned_of_epoch = True
                warn(
                    f"the DistributedSampler is still at epoch {epoch}, so this rank reads the "
                    "same shard again. Call set_epoch(epoch) before each pass"
                )
        begun.number = epochs.number
        epochs.current, epochs.number, self._opened = begun, begun.number + 1, None
        epochs.resumed, epochs.own_states, epochs.is_loaded = None, None, False

    def show_inline_loop(self) -> None:
        """Start an idle hub for a loader without workers, as `top` and `doctor` ask only hubs."""
        if self._inline_session:
            return
        self._inline_since = self._inline_since or time.monotonic()
        if time.monotonic() - self._inline_since >= _SHOWN_AFTER_SECONDS:
            self._inline_session = _native.Session(None, Profile(), [], None)
            self._inline_session.report_from(self.loop_stats)

    def close(self) -> None:
        self.stats()
        self.membership.close()
        self._inline_since = self._inline_session = None

    def end(self, finished: Pass) -> None:
        if finished.log and (length := base.length_of(finished.plan.dataset)) is not None:
            previous, self._positions = self._positions, Positions(finished.log, length)
            self.counts.correlation = previous.correlation(self._positions) if previous else None

    def stats(self) -> Stats:
        for connection in self.membership.open_connections():
            if connection.sharing:
                connection.session.refresh()
                self.counts.prepared += connection.newly_prepared()
        return dataclasses.replace(self.counts, waited_seconds=self.loop_stats.waited_seconds)

    @property
    def _order(self) -> str:
        return "replay" if self.replayer else self.plan.order

    def save(self, is_pass_over: bool, is_as_stock: bool = False) -> State:
        """`is_as_stock` says that the loader is shuffled and sharded in Accelerate's own way."""
        epochs, history = self.epochs, self.membership.history
        # A pass that `iter()` has opened has made its draws already, though it does not count yet.
        opened = self._opened and self._opened()
        current = opened or epochs.current
        number, progress, order = epochs.number, epochs.resumed, self._order
        base_seed = current.base_seed if current and not self.replayer else epochs.base_seed
        if is_pass_over:
            progress = None
        elif progress:
            order = self._resumed_order
        elif current and not current.is_complete and (saved := current.saved()):
            number = epochs.number if opened else current.number
            progress = {"sampler_epoch": current.sampler_epoch, **saved}
            order = order if self.replayer else current.plan.order
        rank, world_size = self.plan.keys.shard
        generators = {name: pack(data) for name, data in self.plan.keys.random_states().items()}
        fields = {
            "dataset": self._identity,
            "order": order,
            "rank": rank,
            "world_size": world_size,
            "epoch": number,
            "base_seed": base_seed,
            "generator": generators.get("own"),
            "loader_generator": generators.get("loader"),
            "progress": progress,
            "cursor": history.cursor,
            "feed_passes": history.passes,
            "has_had_company": history.has_had_company,
        }
        if is_as_stock:
            fields["is_as_stock"] = True
        lanes = epochs.lanes if epochs.is_loaded else current and current.lanes
        if lanes and self.plan.workers.persistent and not progress:
            fields["lanes"] = to_store(lanes.states)
        if states := self._own_states(is_within_pass=bool(progress)):
            fields["own_states"] = states
        return state.sealed(fields)

    def load(self, stored: object) -> None:
        plan, orders = self.plan, [self._order]
        # The default order depends on the release and on the arguments, and the state may be older.
        is_default = not (plan.is_order_given or plan.replay) and plan.seed is None
        if is_default and arguments.may_reorder(plan.keys, plan.dataset):
            orders.append("any")
        own = state.read(stored, plan.keys.shard, orders, self._identity)
        lanes = Lanes.stored(own["lanes"]) if "lanes" in own and plan.workers.persistent else None
        self.epochs = Epochs(own["epoch"], None, True, own["progress"], own["base_seed"], lanes)
        self._resumed_order, self._opened = own["order"], None
        if states := own.get("own_states"):
            self._load_own_states(states)
        cursor = own["cursor"] and tuple(own["cursor"])
        self.membership.resume(History(cursor, own["feed_passes"], own["has_had_company"]))
        generators = {"own": own["generator"], "loader": own["loader_generator"]}
        self.plan.keys.set_random_states({n: unpack(s) for n, s in generators.items() if s})
        if self.replayer:
            self.replayer.rewind()

    def _own_states(self, is_within_pass: bool) -> State:
        """The states of a stateful dataset or sampler that outlast a pass."""
        if self.epochs.own_states is not None:
            return self.epochs.own_states
        last = self.epochs.current
        ended = last.final_positions() if last and not is_within_pass else []
        return source_of(self.plan).own_states(self.plan, ended, is_within_pass)

    def _load_own_states(self, states: State) -> None:
        """This acts at once, so that a `set_epoch` that the script calls next is not undone."""
        plan, self.epochs.own_states = self.plan, states
        generators = plan.keys.random_states()
        for name, owner in ("dataset", plan.dataset), ("iterated", source_of(plan).iterated(plan)):
            if name in states:
                Tracker.at(owner, unpack_position(states[name])).restore()
        plan.keys.set_random_states(generators)


def _batching(given: Mapping[str, Any]) -> list[object]:
    """The batch sampler's settings, which a script may change between two passes."""
    batches = given["batch_sampler"]
    if type(batches) is not base.BatchSampler:
        return [None] * 3
    return [batches.sampler, batches.batch_size, batches.drop_last]


def _for_the_rest(plan: Plan, progress: State, order: str) -> Plan:
    """The rest of a stored pass has that pass's order, and a worker for each of its lanes."""
    if plan.replay:
        return plan
    if "lanes" in progress and "places" not in progress and not plan.is_seeded_by_row:
        count = len(progress["lanes"])
        plan = dataclasses.replace(plan, workers=dataclasses.replace(plan.workers, count=count))
    return dataclasses.replace(plan, order=order)
