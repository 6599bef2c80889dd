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
from potluck._messages import Failed, Piece, Received
from potluck._samples.decode import batch_of, sample_of, samples_of
from potluck._samples.output import OUTPUTS
from potluck._samples.pickling import load_key
from potluck._seeding import Seeder
from potluck._workers.failure import Failure
from potluck._workers.recipe import describe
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

    def next(self) -> Delivery | None:
        current, feed = self._pass, self._feed
        deadline = time.monotonic() + (self._workers.timeout or math.inf)
        while True:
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
                raise Unavailable(self._timeout_message())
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
        counts = received.hits, received.misses, received.skipped
        return Delivery(batch, ticket, received.indices, received.origins, *counts)

    def _decode(self, ticket: Ticket, pieces: list[Piece]) -> Any:
        recipe = self._feed.recipe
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
            keys = failed.indices or ([] if ticket.keys is None else ticket.listed())
            raise Internal(f"workers keep dying on the batch of {_some(keys)}, or in collating it")
        except Exception:
            # As in torch, that batch is lost and the pass can go on.
            if feed.session.give_up(failed.batch, failed.indices):
                indices = np.array(failed.indices, "I").tobytes()
                self._pass.settle(self._open.pop(failed.batch), indices, delivered=False)
                raise

    def _timeout_message(self) -> str:
        message = f"DataLoader timed out after {self._workers.timeout} seconds"
        task, plain_only = self._feed.session.refresh(), self._feed.recipe.plain_only
        if task.keys:
            message += f", waiting for {_some([load_key(key, plain_only) for key in task.keys])}"
        if task.worker_pid == os.getpid():
            return message + " in a Ray actor"
        return message + (
            f" in process {task.worker_pid}" if task.worker_pid else "; no worker is free"
        )


def _some(keys: list[Any]) -> str:
    return ", ".join(map(describe, keys[:8])) + ", ..." * (len(keys) > 8) or "a stream"
