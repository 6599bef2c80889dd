"""Gets the batches of one pass from a feed."""

import itertools
import logging
import math
import os
import time
from functools import partial
from typing import Any

import numpy as np

from potluck._loader import pinning, sampling
from potluck._loader.feed import Feed
from potluck._loader.passes import AnyPass, Delivery, Pass, StreamPass, Ticket
from potluck._loader.prefetch import Prefetch
from potluck._loader.skipping import Skipper
from potluck._log import say
from potluck._samples.decode import batch_of, sample_of, samples_of
from potluck._samples.output import Output
from potluck._samples.pickling import dump_key, load_key
from potluck._seeding import Seeder
from potluck._workers.failure import Failure
from potluck._workers.recipe import describe
from potluck.errors import Internal, Unavailable

_stream_numbers = itertools.count(1)


class FeedReader:
    """Keeps a few requests open at the hub, and turns what comes back into batches."""

    def __init__(self, loader: Any, current: Pass, feed: Feed, output: Output, pins: bool) -> None:
        self._loader, self._pass, self.feed, self._output = loader, current, feed, output
        self._skipper = Skipper(current) if loader.on_error == "skip" else None
        self._open: dict[int, Ticket] = {}
        is_unobserved = isinstance(current, AnyPass) or sampling.draws_only_at_first(loader)
        self._prefetch = Prefetch(loader, may_deepen=is_unobserved and not pins)
        self._buffers_to_lend = self._prefetch.least if pins else 0
        self._is_endless = loader._order == "latest"
        self._feed_picks = isinstance(current, AnyPass) and feed.sharing is not None
        self._plain_only = feed.recipe.plain_only
        self._dump_key = partial(dump_key, plain_only=self._plain_only)
        self._stream = next(_stream_numbers)

        if feed.recipe.collate_fn is None or not loader.num_workers:
            self._collation = "rows"
        else:
            self._collation = "separate" if feed.sharing or self._is_endless else "fused"
        needs = current.needs() if isinstance(current, AnyPass) and self._feed_picks else []
        feed.begin(needs, self._collation)
        self._seeder = Seeder(feed.recipe.collate_fn) if not loader.num_workers else None

    def next(self) -> Delivery | None:
        deadline = time.monotonic() + (self._loader.timeout or math.inf)
        while True:
            room = self._prefetch.room(len(self._open))
            while room and (ticket := self._pass.ticket()):
                self._open[self._request(ticket)] = ticket
                room -= 1
            if not self._open:
                return None
            left = deadline - time.monotonic()
            event = self.feed.next(next(iter(self._open)), self._loader.in_order, min(left, 1.0))
            match event:
                case "batch", batch, pieces, indices, hits, misses, skipped:
                    ticket = self._open.pop(batch)
                    self._prefetch.note(pieces)
                    if pieces or not isinstance(self._pass, StreamPass):
                        return self._deliver(ticket, pieces, indices, hits, misses, skipped)
                    self._pass.end(ticket)
                case "failed", batch, attempt, indices, samples, error:
                    self._on_failure(batch, attempt, indices, samples, error)
                case "died", number:
                    self._on_death(number)
                case None if left <= 0:
                    raise Unavailable(self._timeout_message())

    def _request(self, ticket: Ticket) -> int:
        session = self.feed.session
        seed = 0 if self._collation == "rows" else self._pass.seed_for("collate", ticket.number)
        if self._is_endless:
            return session.request_latest(self._loader.batch_size or 1, seed)
        if isinstance(self._pass, StreamPass):
            return session.request_stream(
                ticket.position, self._loader.batch_size or 1, self._stream
            )
        if self._feed_picks:
            return session.request_any(len(ticket.keys), seed)
        together = not self.feed.recipe.seeds_each_sample
        return session.request_fixed(
            ticket.listed(), self._dump_key, self._pass.seed or 0, ticket.position, together, seed
        )

    def _deliver(
        self, ticket: Ticket, pieces: Any, indices: bytes, hits: int, misses: int, skipped: int
    ) -> Delivery:
        recipe = self.feed.recipe
        if self._buffers_to_lend:
            depth = self._prefetch.least
            pinning.lend_buffers(self.feed.session, pieces, self._buffers_to_lend, depth)
            self._buffers_to_lend = 1
        try:
            if self._collation != "rows":
                (batch,) = samples_of(pieces, plain_only=False)
            elif recipe.collate_fn is None and recipe.batched:
                batch = batch_of(pieces, self._output, self._plain_only)
            elif recipe.collate_fn is not None and self._seeder:
                with self._seeder.preserved():
                    self._seeder.seed(self._pass.seed_for("collate", ticket.number))
                    batch = recipe.collate(samples_of(pieces, self._plain_only))
            else:
                batch = sample_of(pieces, self._output, self._plain_only)
        except Exception:
            self._pass.settle(ticket, indices, delivered=False)
            raise
        return Delivery(batch, ticket, indices, hits, misses, skipped)

    def _on_failure(
        self,
        batch: int,
        attempt: int,
        indices: list[int],
        samples: list[tuple[int, bytes]],
        error: bytes | None,
    ) -> None:
        ticket = self._open[batch]
        failures = {at: Failure.unpack(packed, self._plain_only) for at, packed in samples}
        try:
            if failures and self._skipper:
                substitutes = self._skipper.substitutes(ticket, attempt, failures)
                return self.feed.session.substitute(batch, substitutes, self._dump_key)
            if failures:
                raise next(iter(failures.values())).exception()
            keys = indices or ([] if ticket.keys is None else ticket.listed())
            if error:
                raise Failure.unpack(error, self._plain_only).exception()
            raise Internal(f"workers keep dying on the batch of {_some(keys)}, or in collating it")
        except Exception:
            # As in torch, that batch is lost and the pass can go on.
            if self.feed.session.give_up(batch, indices):
                self._pass.settle(self._open.pop(batch), np.array(indices, "I").tobytes(), False)
                raise

    def _on_death(self, number: int) -> None:
        try:
            obituary = self.feed.bury(number)
            if isinstance(self._pass, StreamPass) and not self._is_endless:
                raise Internal(f"{obituary}, and its part of the iterable dataset cannot be redone")
        except Exception:
            self.feed.close()
            raise
        say(f"{obituary}; starting another", logging.WARNING)
        self.feed.replace(number)

    def _timeout_message(self) -> str:
        message = f"DataLoader timed out after {self._loader.timeout} seconds"
        pid, keys = self.feed.session.refresh() or (None, [])
        if keys:
            message += f", waiting for {_some([load_key(key, self._plain_only) for key in keys])}"
        if pid == os.getpid() and self._loader.executor:
            return message + " in a Ray actor"
        return message + (f" in process {pid}" if pid else "; no worker is free")


def _some(keys: list[Any]) -> str:
    return ", ".join(map(describe, keys[:8])) + ", ..." * (len(keys) > 8) or "a stream"
