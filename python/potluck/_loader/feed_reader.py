"""Gets the batches of one pass from a feed."""

import math
import os
import time
from functools import partial
from typing import Any

import numpy as np

from potluck._loader import pinning
from potluck._loader.connection import FeedConnection
from potluck._loader.prefetch import Prefetch
from potluck._loader.sources.base import Delivery, Pass, Ticket
from potluck._loader.sources.skipping import Skipper
from potluck._objects.search import held_generators
from potluck._random.seeding import Seeder
from potluck._samples.output import OUTPUTS
from potluck._support.log import printable, say
from potluck._support.messages import (
    Failed,
    Origin,
    PendingTask,
    Piece,
    Received,
    RowErrors,
    TaskError,
)
from potluck._workers.failure import Failure
from potluck._workers.fetch import Fetcher
from potluck._workers.recipe import describe_some
from potluck.errors import Internal, PotluckError, Unavailable


class FeedReader:
    """Keeps a few requests open at the hub, and turns what comes back into batches."""

    def __init__(self, current: Pass, connection: FeedConnection, pins: bool) -> None:
        plan, recipe = current.plan, connection.recipe
        self._pass, self._connection, self._workers = current, connection, plan.workers
        self._output = OUTPUTS[plan.output]
        self._skipper = Skipper(current)
        self._open: dict[int, Ticket] = {}
        """The ticket of each open request, by the id that its answer will have."""
        may_deepen = partial(_may_deepen, current, pins)
        self._prefetch = Prefetch(plan.workers, may_deepen, current.may_prefetch())
        self._buffers_to_lend = self._prefetch.least if pins else 0
        collates_here = recipe.collate_fn and connection.collation == "rows"
        roots = recipe.dataset, recipe.collate_fn
        self._seeder = Seeder(held_generators(*roots)) if collates_here else None

    def prefetch(self) -> None:
        """Have as many batches under way as torch has between two calls of `next()`."""
        self._request(self._prefetch.least - 1 - len(self._open))
        self._connection.session.flush()

    def _request(self, count: int) -> None:
        current, connection = self._pass, self._connection
        while count > 0 and (ticket := current.ticket(connection)):
            seed = (
                0 if connection.collation == "rows" else current.seed_for("collate", ticket.number)
            )
            self._open[current.request(connection, ticket, seed)] = ticket
            count -= 1

    def abandon(self, timeout: float) -> None:
        """Persistent workers finish the batches that were prefetched, as they do in torch.

        The next pass goes on from the draws that those batches made.
        """
        if not (lanes := self._pass.lanes):
            return
        self.prefetch()
        # Batches beyond those that torch would have prefetched must not move the lanes on.
        counted = list(self._open)[: self._prefetch.least - 1]
        must_rewind = len(self._open) > len(counted)
        workers = {batch: self._open[batch].worker for batch in counted}
        for batch, worker in (workers | self._pass.last_requests(self._connection)).items():
            event = self._wait(batch, timeout, in_order=True)
            if worker is not None:
                lanes.leave(worker, event.lane_state)
        if must_rewind:
            lanes.rewind()

    def next(self, timeout: float) -> Delivery | None:
        current, connection = self._pass, self._connection
        while True:
            if connection.state.is_isolated and connection.has_had_company():
                connection.note("company arrived")
            self._request(self._prefetch.room(len(self._open)))
            if not self._open:
                return None
            event = self._wait(next(iter(self._open)), timeout, self._workers.in_order)
            ticket = self._open[event.batch]
            ticket.lane_state = event.lane_state or ticket.lane_state
            if isinstance(event, Failed):
                self._on_failure(ticket, event)
                continue
            del self._open[event.batch]
            self._prefetch.note(event.pieces)
            if event.stream_state:
                current.note_stream_state(connection, ticket, event.stream_state)
            if current.accepts(ticket, is_empty=not event.pieces):
                return self._deliver(ticket, event)

    def _wait(self, batch: int, timeout: float, in_order: bool) -> Received | Failed:
        current, connection = self._pass, self._connection
        deadline = time.monotonic() + (timeout or math.inf)
        replaced_before, complaint = connection.replaced_stuck, None
        while True:
            left = deadline - time.monotonic()
            try:
                event = connection.session.next(batch, in_order, min(left, 1.0))
            except PotluckError:
                connection.close()
                raise
            if isinstance(event, (Received, Failed)):
                return event
            if event is None and left <= 0:
                task, is_first = connection.session.refresh(), complaint is None
                if task.since_detour is not None and task.since_detour < timeout:
                    # Time that a shared stream's worker spends on waiting or catching up is not
                    # the dataset's.
                    deadline = time.monotonic() + timeout - task.since_detour
                    continue
                if is_first or task.worker_pid:
                    complaint = self._timeout_message(task, timeout)
                is_stuck = task.own_worker is not None and task.seconds >= timeout / 2
                if is_stuck and is_first and current.can_move:
                    connection.report_stuck(task, replaces=True)
                # A worker that replaces a stuck one gets the same time again, once.
                if not is_first or connection.replaced_stuck == replaced_before:
                    raise Unavailable(complaint)
                deadline = time.monotonic() + timeout
            else:
                connection.handle(event, current.can_move)

    def _deliver(self, ticket: Ticket, received: Received) -> Delivery:
        if self._buffers_to_lend:
            session, depth = self._connection.session, self._prefetch.least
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
        recipe = self._connection.recipe
        if collated := self._pass.collated(self._connection, ticket, pieces):
            return collated[0]
        if self._seeder:
            with self._seeder.preserved():
                self._seeder.seed(self._pass.seed_for("collate", ticket.number))
                return recipe.collate(recipe.codec.samples_of(pieces))
        decode = recipe.codec.batch_of if recipe.batched else recipe.codec.sample_of
        return decode(pieces, self._output)

    def _on_failure(self, ticket: Ticket, failed: Failed) -> None:
        """Substitute other samples, or raise the batch's error.

        If the workers are at fault and not the batch, `connection.note` restarts the pass instead.
        """
        current, connection, cause = self._pass, self._connection, failed.cause
        session, codec = connection.session, connection.recipe.codec
        errors = cause.errors if isinstance(cause, RowErrors) else {}
        failures = {at: Failure.unpack(packed, codec) for at, packed in errors.items()}
        of_task = Failure.unpack(cause.error, codec) if isinstance(cause, TaskError) else None
        if of_task and of_task.config_reads:
            connection.config_reads = frozenset(of_task.config_reads)
            names = printable(", ".join(of_task.config_reads))
            say(f"the dataset has read a setting that did not count ({names}); joining again")
            connection.note("outdated")
        if ticket.is_repeat and session.give_up(failed.batch, []):
            current.accepts(self._open.pop(failed.batch), is_empty=False)
            return None
        if connection.sharing and not self._workers.count and failures and not failed.attempt:
            at, failure = next(iter(failures.items()))
            self._try_here(current.keys_of(ticket, failed.indices)[at], failure)
        try:
            if failures and current.plan.skips_errors:
                others = self._skipper.substitutes(ticket, failed.attempt, failures)
                return session.substitute(failed.batch, list(failures), others, codec.dump_key)
            if failures:
                raise next(iter(failures.values())).exception()
            if of_task:
                raise of_task.exception()
            batch = describe_some(current.keys_of(ticket, failed.indices))
            raise Internal(f"workers keep dying on the batch of {batch}, or in collating it")
        except Exception:
            # As in torch, that batch is lost and the pass can go on.
            if session.give_up(failed.batch, failed.indices):
                indices = np.array(failed.indices, "I").tobytes()
                current.settle(self._open.pop(failed.batch), indices, delivered=False)
                raise

    def _try_here(self, key: Any, failure: Failure) -> None:
        """A dataset may need the trainer's own process, as one does that uses CUDA."""
        if isinstance(failure.exception(), Internal):
            # The sample has killed its worker, and would kill the trainer too.
            return
        recipe = self._connection.recipe
        with Seeder(held_generators(recipe.dataset)).preserved():
            _, errors = Fetcher(recipe, None).fetch(Origin([key], [0]), one_by_one=True)
        if not errors:
            self._connection.note("needs own process", f"in a helper process, {failure.summary}")

    def _timeout_message(self, task: PendingTask, timeout: float) -> str:
        message = f"DataLoader timed out after {timeout} seconds"
        if task.keys:
            message += f", waiting for {self._connection.awaited(task)}"
        if task.worker_pid == os.getpid():
            return message + " in a Ray actor"
        if not task.worker_pid:
            return message + "; no worker is free"
        return f"{message} in process {task.worker_pid}{self._connection.stack(task)}"


def _may_deepen(current: Pass, pins: bool) -> bool:
    if pins or not current.may_prefetch_more:
        return False
    return not current.lanes or current.lanes.may_run_ahead(current.plan.workers.persistent)
