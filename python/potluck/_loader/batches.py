"""The iterator that a training loop holds."""

from typing import Any, Protocol

from potluck._loader import pinning
from potluck._loader.engine import Engine
from potluck._loader.feed import AuditFailed, Feed, MustRejoin
from potluck._loader.feed_reader import FeedReader
from potluck._loader.inline_reader import InlineReader
from potluck._loader.orders.base import Delivery, Pass
from potluck._loader.plan import Plan
from potluck._log import warn
from potluck._samples.output import OUTPUTS
from potluck.errors import InvalidArgument


class Reader(Protocol):
    def next(self, timeout: float) -> Delivery | None:
        """The next batch of a pass, or None at its end. A batch that raises has been settled."""


class Batches:
    """The iterator of one pass. The pass begins with the first `next()`."""

    def __init__(self, engine: Engine, plan: Plan) -> None:
        self._engine, self._plan, self._output = engine, plan, OUTPUTS[plan.output]
        self._pass: Pass | None = None
        self._reader: Reader | None = None
        self._feed: Feed | None = None
        self._turn = self._count = 0
        self._pins = self._is_over = False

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
            if self._pass is None:
                self._pass, self._pins = engine.begin(self._plan), pinning.can_pin(self._plan)
                engine.loop_stats.begin(self._pass.number, *self._pass.progress())
            return self._advance(self._pass)
        finally:
            engine.loop_stats.leave(engine.counts.delivered)

    def _advance(self, current: Pass) -> Any:
        lost_before, delivery = current.lost_batches, None
        try:
            if delivery := self._read(current):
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
        self._account(current, delivery)
        return batch

    def _read(self, current: Pass) -> Delivery | None:
        while True:
            try:
                return self._reader_for(current).next(self._engine.plan.workers.timeout)
            except MustRejoin:
                current.restart()
                self._feed = self._reader = None
            except AuditFailed as failed:
                feed, self._reader = self._feed, None
                assert feed
                current.restart()
                self._feed = None if failed.mismatch.must_leave else feed
                self._engine.membership.note_mismatch(current.plan, feed, failed.mismatch)

    def _reader_for(self, current: Pass) -> Reader:
        engine, may_keep = self._engine, True
        if self._feed and self._feed.turn != self._turn:
            # A later pass has taken the feed, so this one goes on in another.
            if not current.can_move:
                raise InvalidArgument("a later pass has taken this one's persistent workers")
            current.restart()
            self._feed, self._reader, may_keep = None, None, False
        if self._reader:
            return self._reader
        if not (self._feed and self._feed.close.alive):
            self._feed = engine.membership.feed(current.plan, current.worker_seed, may_keep)
        if feed := self._feed:
            self._turn = feed.turn = feed.turn + 1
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
        engine, notices = self._engine, self._engine.membership.notices
        self._count += 1
        notices.foreign_rows += delivery.foreign
        if not self._feed:
            engine.show_inline_loop()
        elif self._feed.sharing and not engine.counts.hits:
            notices.look_for_neighbours(current.plan, self._feed, current.is_complete)
        if engine.reported_length is not None and self._count == engine.reported_length + 1:
            warn(
                f"Length of IterableDataset {type(self._plan.dataset).__name__} was reported to be "
                f"{engine.reported_length}, but {self._count} samples have been fetched. With "
                "workers, each copy of the dataset must yield only its own part"
            )

    def _end(self, current: Pass) -> None:
        feed, self._feed, self._reader, self._is_over = self._feed, None, None, True
        if feed and feed is not self._engine.membership.kept:
            feed.close()
        if self._engine.recorder:
            self._engine.recorder.ended(current)
        self._engine.end(current)
