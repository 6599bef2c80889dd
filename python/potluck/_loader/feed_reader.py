"""Gets the batches of one pass from a feed."""

import math
import os
import time
from typing import Any

import numpy as np

from potluck._loader import pinning
from potluck._loader.feed import Feed
from potluck._loader.orders.base import Delivery, Pass, Ticket
from potluck._loader.prefetch import Prefetch
from potluck._loader.skipping import Skipper
from potluck._messages import Failed, PendingTask, Piece, Received
from potluck._samples.decode import batch_of, class_of, sample_of, samples_of
from potluck._samples.output import OUTPUTS
from potluck._seeding import Seeder
from potluck._stateful import Marked
from potluck._workers.failure import Failure
from potluck._workers.recipe import describe_some
from potluck.errors import Internal, PotluckError, Unavailable


class FeedReader:
    """Keeps a few requests open at the hub, and turns what comes back into batches."""

    def __init__(self, current: Pass, feed: Feed, pins: bool) -> None:
        plan, recipe = current.plan, feed.recipe
        self._pass, self._feed, self._workers = current, feed, plan.workers
        self._output = OUTPUTS[plan.output]
        self._skipper = Skipper(current) if plan.skips_errors else None
        self._open: dict[int, Ticket] = {}
        self._prefetch = Prefetch(plan.workers, current.may_prefetch_more and not pins)
        self._buffers_to_lend = self._prefetch.least if pins else 0
        collates_here = recipe.collate_fn and feed.collation == "rows"
        self._seeder = Seeder(recipe.dataset, recipe.collate_fn) if collates_here else None

    def next(self, timeout: float) -> Delivery | None:
        current, feed = self._pass, self._feed
        deadline = time.monotonic() + (timeout or math.inf)
        replaced_before, complaint = feed.replaced_stuck, None
        while True:
            feed.check_isolation()
            room = self._prefetch.room(len(self._open))
            while room and (ticket := current.ticket(feed)):
                seed = 0 if feed.collation == "rows" else current.seed_for("collate", ticket.number)
                self._open[current.request(feed, ticket, seed)] = ticket
                room -= 1
            if not self._open:
                return None
            left, oldest = deadline - time.monotonic(), next(iter(self._open))
            try:
                event = feed.session.next(oldest, self._workers.in_order, min(left, 1.0))
            except PotluckError:
                feed.close()
                raise
            if type(event) is Received:
                ticket = self._open.pop(event.batch)
                self._prefetch.note(event.pieces)
                if current.accepts(ticket, is_empty=not event.pieces):
                    return self._deliver(ticket, event)
            elif type(event) is Failed:
                self._on_failure(event)
            elif event is None and left <= 0:
                task, is_first = feed.session.refresh(), complaint is None
                if is_first or task.worker_pid:
                    complaint = self._timeout_message(task, timeout)
                is_stuck = task.own_worker is not None and task.seconds >= timeout / 2
                if is_stuck and is_first and current.can_move:
                    feed.report_stuck(task, replaces=True)
                # A worker that replaces a stuck one gets the same time again, once.
                if not is_first or feed.replaced_stuck == replaced_before:
                    raise Unavailable(complaint)
                deadline = time.monotonic() + timeout
            else:
                feed.handle(event, current.can_move)

    def _deliver(self, ticket: Ticket, received: Received) -> Delivery:
        if self._buffers_to_lend:
            session, depth = self._feed.session, self._prefetch.least
            pinning.lend_buffers(session, received.pieces, self._buffers_to_lend, depth)
            self._buffers_to_lend = 1
        try:
            batch = self._decode(ticket, received.pieces)
        except Exception:
            self._pass.settle(ticket, received.indices, delivered=False)
            raise
        counts = received.hits, received.misses, received.skipped, received.foreign
        return Delivery(batch, ticket, received.indices, received.origins, *counts)

    def _decode(self, ticket: Ticket, pieces: list[Piece]) -> Any:
        recipe = self._feed.recipe
        if self._pass.plan.is_stream and class_of(pieces, recipe.plain_only) is Marked:
            batch, ticket.mark = samples_of(pieces, plain_only=False)[0]
            ticket.is_stateful = True
            return batch
        if self._feed.collation != "rows":
            return samples_of(pieces, plain_only=False)[0]
        if self._seeder:
            with self._seeder.preserved():
                self._seeder.seed(self._pass.seed_for("collate", ticket.number))
                return recipe.collate(samples_of(pieces, recipe.plain_only))
        return (batch_of if recipe.batched else sample_of)(pieces, self._output, recipe.plain_only)

    def _on_failure(self, failed: Failed) -> None:
        ticket, feed, plain_only = (
            self._open[failed.batch],
            self._feed,
            self._feed.recipe.plain_only,
        )
        failures = {at: Failure.unpack(packed, plain_only) for at, packed in failed.samples.items()}
        try:
            if failures and self._skipper:
                others = self._skipper.substitutes(ticket, failed.attempt, failures)
                return feed.session.substitute(failed.batch, list(failures), others, feed.dump_key)
            if failures:
                raise next(iter(failures.values())).exception()
            if failed.error:
                raise Failure.unpack(failed.error, plain_only).exception()
            batch = describe_some(self._pass.keys_of(ticket, failed.indices))
            raise Internal(f"workers keep dying on the batch of {batch}, or in collating it")
        except Exception:
            # As in torch, that batch is lost and the pass can go on.
            if feed.session.give_up(failed.batch, failed.indices):
                indices = np.array(failed.indices, "I").tobytes()
                self._pass.settle(self._open.pop(failed.batch), indices, delivered=False)
                raise

    def _timeout_message(self, task: PendingTask, timeout: float) -> str:
        message = f"DataLoader timed out after {timeout} seconds"
        if task.keys:
            message += f", waiting for {self._feed.awaited(task)}"
        if task.worker_pid == os.getpid():
            return message + " in a Ray actor"
        if not task.worker_pid:
            return message + "; no worker is free"
        return f"{message} in process {task.worker_pid}{self._feed.stack(task)}"
