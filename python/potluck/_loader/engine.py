"""Runs a loader's passes. It holds no reference to the loader, which is so freed at once."""

import dataclasses
import os
from typing import Any

from potluck import _native
from potluck._loader import pinning
from potluck._loader.epochs import Epochs
from potluck._loader.feed import DatasetChanged
from potluck._loader.feed_reader import FeedReader
from potluck._loader.inline_reader import InlineReader
from potluck._loader.membership import Membership, recipe_of
from potluck._loader.passes import Delivery, Pass, StreamPass
from potluck._loader.sampling import mix, shard
from potluck._loader.stats import Positions, Stats
from potluck._log import count, say
from potluck._samples.output import OUTPUTS
from potluck.errors import InvalidArgument


class Engine:
    def __init__(self, order: str) -> None:
        self.epochs = Epochs(order)
        self.tally = Stats()
        self.loop_stats = _native.LoopStats()
        self._membership = Membership(order)
        self._pid = os.getpid()
        self._positions: Positions | None = None

    @property
    def membership(self) -> Membership:
        if self._pid != os.getpid():
            # A forked child is a trainer of its own.
            self._pid, self._membership = os.getpid(), Membership(self.epochs.order)
        return self._membership

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.epochs.order,)

    def stats(self) -> Stats:
        if (feed := self.membership.kept) and feed.close.alive:
            feed.session.refresh()
            self.tally.prepared += feed.newly_prepared()
        return dataclasses.replace(self.tally, waited_seconds=self.loop_stats.waited_seconds)

    def record_order(self, finished: Pass, dataset: Any) -> None:
        if finished.log and hasattr(dataset, "__len__"):
            previous, self._positions = self._positions, Positions(finished.log, len(dataset))
            self.tally.correlation = previous.correlation(self._positions) if previous else None


class Batches:
    """The iterator of one pass. The pass begins with the first `next()`."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._engine: Engine = loader._engine
        self._output = OUTPUTS[loader._output]
        self._pass: Pass | None = None
        self._reader: FeedReader | InlineReader | None = None
        self._token = object()
        self._pins = False
        self._is_over = False

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._is_over:
            raise StopIteration
        self._engine.loop_stats.enter()
        try:
            return self._advance(self._pass or self._begin())
        finally:
            self._engine.loop_stats.leave(self._engine.tally.delivered)

    def _begin(self) -> Pass:
        self._pass = self._engine.epochs.begin(self._loader)
        self._pins = pinning.can_pin(self._loader)
        if isinstance(self._pass, StreamPass) and self._pass.replay:
            say(f"resuming a stream by reading past {count(self._pass.replay, 'batch', 'es')}")
        return self._pass

    def _advance(self, current: Pass) -> Any:
        while delivery := self._read(current):
            if isinstance(current, StreamPass) and current.delivered < current.replay:
                current.settle(delivery.ticket, b"", delivered=True)
                continue
            try:
                batch = self._output.finish(delivery.batch)
                batch = pinning.pinned(batch) if self._pins else batch
            except Exception:
                current.settle(delivery.ticket, delivery.indices, delivered=False)
                raise
            self._account(current, delivery)
            return batch
        self._end(current)
        raise StopIteration

    def _read(self, current: Pass) -> Delivery | None:
        while True:
            reader = self._reader
            if reader is None:
                reader = self._attach(current, may_keep=True)
            elif reader.feed and reader.feed.user is not self._token:
                # A later pass has taken the feed, so this one goes on in another.
                reader = self._move(current, may_keep=False)
            try:
                return reader.next()
            except DatasetChanged:
                assert reader.feed
                reader.feed.close()
                self._move(current, may_keep=True)

    def _move(self, current: Pass, may_keep: bool) -> FeedReader | InlineReader:
        if isinstance(current, StreamPass) and self._engine.epochs.order != "latest":
            raise InvalidArgument("a later pass has taken over this iterator's persistent workers")
        current.restart()
        return self._attach(current, may_keep)

    def _attach(self, current: Pass, may_keep: bool) -> FeedReader | InlineReader:
        loader, epochs = self._loader, self._engine.epochs
        # Workers get the seeds that torch would give them, unless the pass must be repeatable.
        is_repeatable = loader.seed is not None or isinstance(current, StreamPass)
        seed = current.seed if is_repeatable else epochs.base_seed
        feed = self._engine.membership.feed(loader, seed or 0, may_keep)
        if current.seed is None:
            # Trainers in fixed order share only if they agree on a seed, so they take the feed's.
            root = (
                (feed.hub_id, feed.passes) if feed and feed.sharing else (seed or 0, current.number)
            )
            current.seed = mix(*root, shard(loader)[0])
        if feed is None:
            recipe = recipe_of(loader, epochs.order, is_shared=False)
            self._reader = InlineReader(loader, current, recipe, self._output)
        else:
            feed.user = self._token
            feed.passes += 1
            self._engine.loop_stats.begin(current.number, *current.progress())
            feed.session.report_from(self._engine.loop_stats)
            self._reader = FeedReader(loader, current, feed, self._output, self._pins)
        return self._reader

    def _account(self, current: Pass, delivery: Delivery) -> None:
        tally, feed = self._engine.tally, self._reader and self._reader.feed
        tally.delivered += delivery.hits + delivery.misses
        tally.hits += delivery.hits
        tally.misses += delivery.misses
        tally.skipped += delivery.skipped
        if feed:
            tally.prepared += feed.newly_prepared()
            feed.history.advance(feed.session.cursor, feed.passes)
        else:
            tally.prepared += delivery.misses
        current.settle(delivery.ticket, delivery.indices, delivered=True)
        # A sampler may give more than its `len`, so only one that has ended ends the pass.
        if current.is_complete and current.is_exhausted:
            self._end(current)

    def _end(self, current: Pass) -> None:
        feed = self._reader and self._reader.feed
        self._is_over, self._reader = True, None
        if feed and feed is not self._engine.membership.kept:
            feed.close()
        self._engine.record_order(current, self._loader.dataset)
