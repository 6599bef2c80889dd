"""What a loader keeps between its passes. It holds no reference to the loader itself."""

import dataclasses
import os
import time
from collections.abc import Mapping
from typing import Any

from potluck import _native
from potluck._loader import arguments, base, own_states, state
from potluck._loader.feed import History
from potluck._loader.identity import identify
from potluck._loader.index_map import IndexMap
from potluck._loader.membership import Membership
from potluck._loader.orders import pass_class
from potluck._loader.orders.base import Epochs, Pass
from potluck._loader.plan import Plan
from potluck._loader.state import State, pack, unpack
from potluck._loader.stats import Positions, Stats
from potluck._log import warn
from potluck._messages import Profile
from potluck._record.observers import Recorder, Replayer

# A loader without workers appears in `top` once it has been read for this long.
_SHOWN_AFTER_SECONDS = 0.5


class Engine:
    def __init__(self, given: Mapping[str, Any], identity: State | None = None) -> None:
        self._given, self.plan = given, arguments.resolve(given)
        self._identity = identity or identify(self.plan.dataset, self.plan.vouched)
        self.recorder = Recorder(self.plan) if self.plan.record else None
        self.replayer = Replayer(self.plan) if self.plan.replay else None
        self.epochs = Epochs()
        self.counts = Stats()
        self.loop_stats = _native.LoopStats()
        self._membership, self._pid = Membership(), os.getpid()
        self._positions: Positions | None = None
        self._index_map: IndexMap | None = None
        self._has_warned_of_epoch = False
        self.reported_length: int | None = None
        """The length of a stream, once the user has asked for it."""
        self._inline_since: float | None = None
        self._inline_session: _native.Session | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self._given, self._identity)

    def follow(self, given: Mapping[str, Any]) -> Plan:
        """The plan is resolved again only if somebody has replaced an attribute of the loader."""
        if any(value is not self._given[name] for name, value in given.items()):
            self._given, self.plan = given, arguments.resolve(given)
        return self.plan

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

    def begin(self, plan: Plan) -> Pass:
        epochs, sampler = self.epochs, plan.keys.sampler
        if plan.keys.is_sharded:
            if epochs.resumed and epochs.resumed["sampler_epoch"] is not None:
                sampler.set_epoch(epochs.resumed["sampler_epoch"])
            is_next = epochs.current and epochs.current.is_complete and sampler.shuffle
            if is_next and sampler.epoch == epochs.sampler_epoch and not self._has_warned_of_epoch:
                self._has_warned_of_epoch = True
                warn(
                    f"the DistributedSampler is still at epoch {sampler.epoch}, so this rank reads "
                    "the same shard again. Call set_epoch(epoch) before each pass"
                )
            epochs.sampler_epoch = sampler.epoch
        if self.replayer:
            begun: Pass = self.replayer.begin(plan, epochs)
        else:
            begun = pass_class(plan)(plan.on_base(self._index_map), epochs)
        epochs.current, epochs.resumed, epochs.number = begun, None, begun.number + 1
        self._index_map, epochs.own_states = begun.plan.index_map, None
        return begun

    def show_inline_loop(self) -> None:
        """Only a hub answers `top` and `doctor`, so a loop that needs none gets an idle one."""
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
        if (feed := self.membership.kept) and feed.close.alive:
            feed.session.refresh()
            self.counts.prepared += feed.newly_prepared()
        return dataclasses.replace(self.counts, waited_seconds=self.loop_stats.waited_seconds)

    @property
    def _order(self) -> str:
        return "replay" if self.replayer else self.plan.order

    def save(self, is_pass_over: bool) -> State:
        epochs, history, current = self.epochs, self.membership.history, self.epochs.current
        number, progress = epochs.number, epochs.resumed
        if is_pass_over:
            progress = None
        elif not progress and current and not current.is_complete and (saved := current.saved()):
            number, progress = current.number, {"sampler_epoch": epochs.sampler_epoch, **saved}
        rank, world_size = self.plan.keys.shard
        generators = {name: pack(data) for name, data in self.plan.keys.random_states().items()}
        fields = {
            "dataset": self._identity,
            "order": self._order,
            "rank": rank,
            "world_size": world_size,
            "epoch": number,
            "base_seed": epochs.base_seed,
            "generator": generators.get("own"),
            "loader_generator": generators.get("loader"),
            "progress": progress,
            "cursor": history.cursor,
            "feed_passes": history.passes,
            "has_had_company": history.has_had_company,
        }
        if states := own_states.save(self.plan, epochs, is_within_pass=bool(progress)):
            fields["own_states"] = states
        return state.sealed(fields)

    def load(self, stored: object) -> None:
        own = state.read(stored, self.plan.keys.shard, self._order, self._identity)
        self.epochs = Epochs(own["epoch"], None, own["progress"], own["base_seed"])
        own_states.load(self.plan, self.epochs, own.get("own_states"))
        cursor = own["cursor"] and tuple(own["cursor"])
        self.membership.resume(History(cursor, own["feed_passes"], own["has_had_company"]))
        generators = {"own": own["generator"], "loader": own["loader_generator"]}
        self.plan.keys.set_random_states({n: unpack(s) for n, s in generators.items() if s})
        if self.replayer:
            self.replayer.rewind()
