"""The iterator that a training loop holds. As in torch, the workers belong to it."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from potluck._loader import pinning
from potluck._loader.connection import FeedConnection, Restart
from potluck._loader.engine import Engine
from potluck._loader.feed_reader import FeedReader
from potluck._loader.live_dataset import LiveDataset
from potluck._loader.membership import rows_read
from potluck._loader.sources.base import Delivery, Pass, Reader
from potluck._loader.tally import Tally
from potluck._samples.output import OUTPUTS
from potluck._support import worker_info
from potluck._support.log import warn
from potluck.errors import PotluckError

_END = object()


class Batches:
    """The iterator of one pass, or with persistent workers of one pass after another."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._pid = engine, os.getpid()
        self._pass: Pass | None = None
        self._earlier: Pass | None = None
        """The last pass of these workers, until the next has begun."""
        self._reader: Reader | None = None
        self._connection: FeedConnection | None = None
        self._purpose: object = None
        """What the workers were started for. A pass that needs others gets new ones."""
        self._live: LiveDataset | None = None
        self._unused: Delivery | None = None
        """A batch that `next()` has returned to a framework that reads ahead. It counts as
        delivered at the next call, since only then does the training step get it."""
        self._reset()

    def _reset(self, loader: object = None) -> None:
        """Begin the next pass. torch's `__iter__` calls this name on a persistent iterator."""
        engine, earlier = self._engine, self._pass
        if self._pid != os.getpid():
            # A forked child is a trainer of its own.
            self._pid, self._connection, self._reader = os.getpid(), None, None
        if earlier and self._unused:
            earlier.settle(self._unused.ticket, self._unused.indices, delivered=False)
        self._unused, self._is_read_ahead = None, engine.is_read_ahead
        if isinstance(self._reader, FeedReader):
            try:
                self._reader.abandon(engine.plan.workers.timeout)
            except (Restart, PotluckError):
                self._release()
        self._plan, self._membership = engine.refreshed_plan(), engine.membership
        self._tally = Tally.of(self._plan.dataset) if Tally.of else None
        self._output = OUTPUTS[self._plan.output]
        self._earlier, self._pass, self._reader = earlier or self._earlier, None, None
        self._count = 0
        self._pins = self._is_counted = self._is_over = False
        # A pass that is seeded by row depends on its number, and on no draw of the script's. It
        # begins with the first `next()`, so that an iterator that is never read uses up no number.
        if not self._plan.is_seeded_by_row:
            self._begin()

    def _begin(self) -> Pass:
        engine, kept = self._engine, self._connection
        if kept and (engine.epochs.is_loaded or not kept.is_open):
            self._release()
        self._epochs, self._reader, kept = engine.epochs, None, self._connection
        current = self._pass = engine.open(self._plan, self._earlier if kept else None)
        self._earlier = None
        plan, workers = current.plan, current.plan.workers
        self._pins = pinning.can_pin(plan)
        if kept and kept.sharing:
            current.note_sharing()
        if kept and self._purpose != _purpose_of(current):
            self._release()
        if not self._connection:
            self._connect(current)
        if self._connection and self._connection.sharing and not current.lanes:
            # Requests would have to wait for the feed's seed, and `iter()` must not block. So only
            # the sampler is read now, as far as torch would read it.
            current.read_ahead(workers.prefetch_factor * workers.count)
        elif isinstance(reader := self._reader_for(current), FeedReader) and not plan.replay:
            reader.prefetch()
        return current

    def _connect(self, current: Pass) -> None:
        plan, membership = current.plan, self._membership
        config = current.worker_config(plan, current.worker_seed, bool(current.lanes))
        if self._tally:
            config = dataclasses.replace(config, tally_number=self._tally.number)
        connection = self._connection = membership.connect(plan, config)
        self._live = None
        if connection and connection.sharing:
            current.note_sharing()
            if why := current.why_order_is_kept():
                membership.notices.kept_order(why)
            if not (plan.workers.count or current.is_endless):
                batch_seconds = membership.sample_seconds * plan.keys.batch_size
                self._live = LiveDataset(connection, batch_seconds)
        self._purpose = _purpose_of(current)

    def _release(self) -> None:
        connection, self._connection, self._reader, self._live = self._connection, None, None, None
        if connection and self._pid == os.getpid():
            self._membership.release(connection)

    @property
    def _workers(self) -> tuple[()]:
        """Ultralytics shuts an iterator down only if it has this, as torch's does with workers.

        It is empty, since Ultralytics would terminate the processes and Potluck replace them.
        """
        if not self._plan.workers.count:
            raise AttributeError("an iterator without workers has no attribute '_workers'")
        return ()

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
        outer_number = worker_info.tally_number
        if self._tally and not self._connection:
            worker_info.tally_number = self._tally.number
        try:
            return self._advance(self._pass if self._is_counted and self._pass else self._first())
        finally:
            worker_info.tally_number = outer_number
            engine.loop_stats.leave(engine.counts.delivered)

    def marking_last(self) -> Iterator[tuple[Any, bool]]:
        """Each batch, with True for the last. Like Accelerate, this reads one batch ahead."""
        self._is_read_ahead = lambda: True
        following = next(self, _END)
        while following is not _END:
            batch, following = following, next(self, _END)
            yield batch, following is _END

    def _first(self) -> Pass:
        engine, current = self._engine, self._pass
        if current is None or self._epochs is not engine.epochs:
            # A state that was loaded after `iter()` still decides what this pass is.
            current = self._begin()
        engine.count(current)
        self._is_counted = True
        engine.loop_stats.begin(current.number, *current.progress())
        if self._tally:
            self._tally.began(
                self._plan, self._membership.notices, engine.counts, engine.loop_stats
            )
        return current

    def _advance(self, current: Pass) -> Any:
        if self._unused:
            used, self._unused = self._unused, None
            self._account(current, used)
            if self._is_over:
                raise StopIteration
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
        if self._is_read_ahead and self._is_read_ahead():
            self._unused = delivery
        else:
            self._account(current, delivery)
        return batch

    def _read(self, current: Pass) -> Delivery | None:
        while True:
            try:
                if self._live:
                    self._live.check()
                reader = self._reader or self._reader_for(current)
                return reader.next(self._engine.plan.workers.timeout)
            except Restart as restart:
                connection, self._reader = self._connection, None
                assert connection
                current.restart()
                if connection.state.is_resting:
                    self._release()
                self._membership.note_restart(current.plan, connection, restart)

    def _reader_for(self, current: Pass) -> Reader:
        """The reader of the rest of the pass. If the connection was closed, it makes a new one."""
        engine = self._engine
        if self._connection and not self._connection.is_open:
            self._connect(current)
        if connection := self._connection:
            connection.session.report_from(engine.loop_stats)
            current.attach(connection)
        if engine.recorder:
            engine.recorder.began(current, is_shared=bool(connection and connection.sharing))
        reader = FeedReader(current, connection, self._pins) if connection else None
        self._reader = reader or current.inline_reader()
        return self._reader

    def _account(self, current: Pass, delivery: Delivery) -> None:
        engine, counts, connection = self._engine, self._engine.counts, self._connection
        if engine.recorder:
            engine.recorder.delivered(current, delivery, is_local=not connection)
        elif engine.replayer:
            engine.replayer.delivered(current, delivery)
        counts.delivered += delivery.hits + delivery.misses
        counts.hits += delivery.hits
        counts.misses += delivery.misses
        counts.skipped += delivery.skipped
        counts.prepared += connection.newly_prepared() if connection else delivery.misses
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
        if self._tally and self._count == 1:
            self._tally.delivered_first(engine.loop_stats)
        if not self._connection:
            engine.show_inline_loop()
        elif self._connection.sharing:
            notices.look_at_sharing(current, self._connection, engine.counts)
        elif current.lanes and (current.is_complete or self._count.bit_count() == 1):
            notices.look_at_draws(current)
        if engine.reported_length is not None and self._count == engine.reported_length + 1:
            warn(
                f"Length of IterableDataset {type(self._plan.dataset).__name__} was reported to be "
                f"{engine.reported_length}, but {self._count} samples have been fetched. With "
                "workers, each copy of the dataset must yield only its own part"
            )

    def _end(self, current: Pass) -> None:
        self._reader, self._is_over = None, True
        if current.plan.is_finite_stream and self._connection and self._connection.sharing:
            # A stream's end shows only after its last batch.
            self._membership.notices.look_at_sharing(current, self._connection, self._engine.counts)
        if not self._plan.workers.persistent:
            self._release()
        if self._engine.recorder:
            self._engine.recorder.ended(current)
        self._engine.end(current)


def _purpose_of(current: Pass) -> object:
    return current.plan.workers.count, rows_read(current.plan), bool(current.lanes)
