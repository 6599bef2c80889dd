"""The iterator that a training loop holds. As in torch, the workers belong to it."""

import os
from typing import Any

from potluck._loader import admission, pinning
from potluck._loader.engine import Engine
from potluck._loader.feed import AuditFailed, Feed, MustRejoin
from potluck._loader.feed_reader import FeedReader, MustReadHere
from potluck._loader.inline_reader import InlineReader
from potluck._loader.live_dataset import LiveDataset
from potluck._loader.membership import reading
from potluck._loader.orders.base import Delivery, Pass
from potluck._samples.output import OUTPUTS
from potluck._support.log import warn
from potluck.errors import PotluckError


class Batches:
    """The iterator of one pass, or with persistent workers of one pass after another."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._pid = engine, os.getpid()
        self._pass: Pass | None = None
        self._earlier: Pass | None = None
        """The last pass of these workers, until the next has begun."""
        self._reader: FeedReader | InlineReader | None = None
        self._feed: Feed | None = None
        self._purpose: object = None
        """What the workers were started for."""
        self._live: LiveDataset | None = None
        self._ahead: Delivery | None = None
        self._held_back: Delivery | None = None
        """A batch that `next()` has returned to a framework that reads ahead."""
        self._reset()

    def _reset(self, loader: object = None) -> None:
        """Begin the next pass. torch's `__iter__` calls this name on a persistent iterator."""
        engine, earlier = self._engine, self._pass
        if self._pid != os.getpid():
            # A forked child is a trainer of its own.
            self._pid, self._feed, self._reader = os.getpid(), None, None
        if earlier and (unused := self._ahead or self._held_back):
            earlier.settle(unused.ticket, unused.indices, delivered=False)
        self._ahead = self._held_back = None
        if isinstance(self._reader, FeedReader):
            try:
                self._reader.abandon(engine.plan.workers.timeout)
            except (MustRejoin, PotluckError):
                self._release()
        self._plan, self._membership = engine.refreshed_plan(), engine.membership
        self._output = OUTPUTS[self._plan.output]
        self._earlier, self._pass, self._reader = earlier or self._earlier, None, None
        self._count = 0
        self._pins = self._is_counted = self._is_over = False
        # Such a pass depends on its number and on no draw of the script's. It begins with the first
        # `next()`, so that an iterator that is never read does not use up a number.
        if not self._plan.is_seeded_by_row:
            self._begin()

    def _begin(self) -> Pass:
        engine, feed = self._engine, self._feed
        if feed and (engine.epochs.is_loaded or not feed.close.alive):
            self._release()
        self._epochs, self._reader = engine.epochs, None
        current = self._pass = engine.open(self._plan, self._earlier if self._feed else None)
        self._earlier = None
        plan, workers = current.plan, current.plan.workers
        self._pins = pinning.can_pin(plan)
        if self._feed and self._feed.sharing:
            current.lanes = None
        if self._feed and self._purpose != self._purpose_of(current):
            self._release()
        if not self._feed:
            self._join(current)
        if self._feed and self._feed.sharing:
            # Asking would mean waiting for the other jobs, which `iter()` does not do.
            current.read_ahead(workers.prefetch_factor * workers.count)
        elif isinstance(reader := self._reader_for(current), FeedReader) and not plan.replay:
            reader.prefetch()
        return current

    @staticmethod
    def _purpose_of(current: Pass) -> object:
        plan = current.plan
        return plan.workers.count, reading(plan), bool(current.lanes)

    def _join(self, current: Pass) -> None:
        plan, membership = current.plan, self._membership
        config = admission.config(plan, current.worker_seed, seeds_as_torch=bool(current.lanes))
        feed = self._feed = membership.feed(plan, config)
        self._live = None
        if feed and feed.sharing:
            current.lanes = None
            if not (plan.is_order_given or plan.order == "any" or plan.seed is not None):
                membership.notices.kept_order(plan)
            if not (plan.workers.count or plan.is_stream):
                self._live = LiveDataset(feed, membership.sample_seconds * plan.keys.batch_size)
        self._purpose = self._purpose_of(current)

    def _release(self) -> None:
        feed, self._feed, self._reader, self._live = self._feed, None, None, None
        if feed and self._pid == os.getpid():
            self._membership.release(feed)

    def _shutdown_workers(self) -> None:
        """Scripts call this name on torch's iterator."""
        self._is_over = True
        self._release()

    def __del__(self) -> None:
        # As the interpreter ends, the names of modules may be gone, `contextlib` among them.
        try:  # noqa: SIM105
            self._release()
        except Exception:
            pass

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A loader that is pickled or copied leaves its persistent iterator behind."""
        return type(None), ()

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        return self._plan.count_batches()

    def __next__(self) -> Any:
        if self._is_over:
            raise StopIteration
        engine = self._engine
        engine.loop_stats.enter()
        try:
            return self._advance(self._pass if self._is_counted and self._pass else self._first())
        finally:
            engine.loop_stats.leave(engine.counts.delivered)

    def has_next(self) -> bool:
        """Read the next batch now, as Accelerate does. It is delivered only by `next()`."""
        if self._pass and not (self._is_over or self._ahead):
            self._engine.loop_stats.enter()
            try:
                self._ahead = self._read(self._pass)
            finally:
                self._engine.loop_stats.leave(self._engine.counts.delivered)
            if not self._ahead:
                self._end(self._pass)
        return not self._is_over

    def _first(self) -> Pass:
        engine, current = self._engine, self._pass
        if current is None or self._epochs is not engine.epochs:
            # A state that was loaded after `iter()` still decides what this pass is.
            current = self._begin()
        engine.count(current)
        self._is_counted = True
        engine.loop_stats.begin(current.number, *current.progress())
        return current

    def _advance(self, current: Pass) -> Any:
        if self._held_back:
            used, self._held_back = self._held_back, None
            self._account(current, used)
            if self._is_over:
                raise StopIteration
        lost_before, delivery = current.lost_batches, None
        try:
            delivery, self._ahead = self._ahead or self._read(current), None
            if delivery:
                batch = self._output.finish(delivery.batch)
                batch = pinning.pinned(batch) if self._pins else batch
        except Exception as error:
            if delivery:
                current.settle(delivery.ticket, delivery.indices, delivered=False)
            if self._engine.recorder and current.lost_batches > lost_before:
                self._engine.recorder.lost(current, error)
            raise
        if not delivery:
            self._end(current)
            raise StopIteration
        if self._engine.is_read_ahead and self._engine.is_read_ahead():
            self._held_back = delivery
        else:
            self._account(current, delivery)
        return batch

    def _read(self, current: Pass) -> Delivery | None:
        membership = self._membership
        while True:
            try:
                if self._live and (why := self._live.why_read_here()):
                    raise MustReadHere(why)
                reader = self._reader or self._reader_for(current)
                return reader.next(self._engine.plan.workers.timeout)
            except MustReadHere as why:
                membership.notices.reads_here(current.plan, str(why))
                self._release()
                current.restart()
            except MustRejoin:
                self._restart(current).close()
            except AuditFailed as failed:
                membership.note_mismatch(current.plan, self._restart(current), failed.mismatch)

    def _restart(self, current: Pass) -> Feed:
        """Give up the open requests. If the feed is then closed, the pass goes on in another."""
        assert self._feed
        current.restart()
        self._reader = None
        return self._feed

    def _reader_for(self, current: Pass) -> FeedReader | InlineReader:
        engine = self._engine
        if self._feed and not self._feed.close.alive:
            self._join(current)
        if feed := self._feed:
            feed.session.report_from(engine.loop_stats)
            current.attach(feed)
        if engine.recorder:
            engine.recorder.began(current, is_shared=bool(feed and feed.sharing))
        self._reader = FeedReader(current, feed, self._pins) if feed else InlineReader(current)
        return self._reader

    def _account(self, current: Pass, delivery: Delivery) -> None:
        engine, counts, feed = self._engine, self._engine.counts, self._feed
        if engine.recorder:
            engine.recorder.delivered(current, delivery, is_local=not feed)
        elif engine.replayer:
            engine.replayer.delivered(current, delivery)
        counts.delivered += delivery.hits + delivery.misses
        counts.hits += delivery.hits
        counts.misses += delivery.misses
        counts.skipped += delivery.skipped
        counts.prepared += feed.newly_prepared() if feed else delivery.misses
        current.settle(delivery.ticket, delivery.indices, delivered=True)
        self._tell_user(current, delivery)
        # A sampler may give more than its `len`, so only one that has ended ends the pass.
        if current.is_complete and current.is_exhausted:
            self._end(current)
        elif current.is_complete and engine.recorder:
            engine.recorder.ended(current)

    def _tell_user(self, current: Pass, delivery: Delivery) -> None:
        engine, notices = self._engine, self._membership.notices
        self._count += 1
        notices.foreign_rows += delivery.foreign
        if not self._feed:
            engine.show_inline_loop()
        elif self._feed.sharing and not engine.counts.hits:
            notices.look_for_neighbours(current.plan, self._feed, current.is_complete)
        elif current.lanes and (current.is_complete or self._count.bit_count() == 1):
            notices.look_at_lanes(current.plan, current.lanes)
        if engine.reported_length is not None and self._count == engine.reported_length + 1:
            warn(
                f"Length of IterableDataset {type(self._plan.dataset).__name__} was reported to be "
                f"{engine.reported_length}, but {self._count} samples have been fetched. With "
                "workers, each copy of the dataset must yield only its own part"
            )

    def _end(self, current: Pass) -> None:
        self._reader, self._is_over = None, True
        if not self._plan.workers.persistent:
            self._release()
        if self._engine.recorder:
            self._engine.recorder.ended(current)
        self._engine.end(current)
