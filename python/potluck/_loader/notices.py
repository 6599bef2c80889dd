"""Tells the user, once, where a loader shares less or draws worse than it could, and why."""

import math
import os
import threading
import time
import weakref

from potluck import _native
from potluck._frameworks.ranks import own_rank
from potluck._loader.connection import FeedConnection
from potluck._loader.plan import Plan
from potluck._loader.sources.base import Pass
from potluck._loader.stats import Stats
from potluck._samples.codec import Codec
from potluck._support.log import VOUCH, count, say, warn
from potluck._support.messages import Mismatch, TaskError, Verdict
from potluck._workers.failure import Failure
from potluck._workers.stream_iteration import START_ROWS
from potluck.errors import NotSharingWarning

# Another job may start at any time, so a loader keeps looking for one, at doubling intervals.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 16.0

_last_readers: dict[tuple[str, str, bytes], tuple[weakref.ref[FeedConnection], int]] = {}
"""For each feed, the connection of this process that last looked for neighbours, and its thread."""
os.register_at_fork(after_in_child=_last_readers.clear)


class Notices:
    def __init__(self) -> None:
        self.foreign_rows = 0
        """How many delivered rows were made by the workers of other trainers."""
        self.complaint: str | None = None
        """The latest warning that the loader does not share."""
        self._has_left = False
        self._said: set[str] = set()
        self._next_look, self._pause = 0.0, _FIRST_PAUSE
        self._has_met_thread = False

    def refused(self, plan: Plan, why: str) -> None:
        if self._is_news(why):
            self._warn(plan, f"has no effect, and this loader works alone: {why}")

    def stays_on_host(self) -> None:
        if self._is_news("endpoint"):
            say("a finite stream is shared only on its own host, so endpoint= does not apply to it")

    def reads_here(self, plan: Plan, why: str) -> None:
        assert plan.share
        if self._is_news(why):
            say(f"share={plan.share.name!r}: the rest of this pass is read in this process: {why}")

    def kept_order(self, why: str) -> None:
        if self._is_news("order"):
            say(order_kept("this loader", why, 'order="any"'))

    def look_at_draws(self, current: Pass) -> None:
        if "draws" not in self._said and current.workers_draw_alike():
            self._said.add("draws")
            warn(
                f"{type(current.plan.dataset).__name__} or its collate_fn holds a random "
                "generator, and each worker has a copy that gives the same numbers, as it does "
                "under torch. Seed it in worker_init_fn, or pass seed= to potluck.DataLoader, "
                "which then seeds it for each sample"
            )

    def _is_news(self, topic: str) -> bool:
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new

    def mismatched(self, plan: Plan, mismatch: Mismatch, codec: Codec) -> None:
        assert plan.share
        why = explained(mismatch, codec, is_vouched=bool(plan.vouched))
        received = f"It had received {count(self.foreign_rows, 'row')} of other jobs"
        if not mismatch.must_leave:
            warn(
                f"share={plan.share.name!r}: two jobs in this loader's feed have begun to differ, "
                f"and the one that changed is being sent away: {why}. {received}, of which the "
                "latest may be wrong"
            )
        elif mismatch.was_admitted or not self._has_left:
            self._has_left = True
            self._warn(plan, f"no longer joins this loader to the other jobs: {why}. {received}")

    def look_at_sharing(self, current: Pass, connection: FeedConnection, counts: Stats) -> None:
        if why := current.why_alone:
            if self._is_news(why):
                self._warn(current.plan, f"leaves this loader to read its stream alone: {why}")
        # Jobs with different orders have a few hits too, where the orders agree by chance.
        elif counts.hits < counts.delivered / 8:
            self._look_for_neighbours(current, connection)

    def _look_for_neighbours(self, current: Pass, connection: FeedConnection) -> None:
        plan, now = current.plan, time.monotonic()
        if now < self._next_look and not (current.is_complete and self._next_look < math.inf):
            return
        self._next_look, self._pause = now + self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        if not connection.sharing or connection.sharing.endpoint:
            return
        if self._is_news("isolation") and (why := _native.why_isolated()):
            # The processes of this Slurm job may still share, so the loader goes on looking.
            name = connection.sharing.name
            warn(f"share={name!r} has only a limited effect: {why}", NotSharingWarning)
        self._has_met_thread |= _is_read_in_another_thread(connection)
        if plan.is_finite_stream and connection.has_had_company():
            # A stream may have another fingerprint in each epoch, so the jobs that it shares with
            # can be in another feed for now.
            batches = current.progress()[0] / plan.workers.count
            is_past_start = batches >= 4 and batches * plan.keys.batch_size >= 4 * START_ROWS
            expects_hits = is_past_start and not connection.has_found_change
            if why := connection.session.why_stream_has_no_hits(expects_hits):
                self._warn(plan, f"shares nothing with its neighbours, because {why}")
        elif self._has_met_thread and (why := _why_threads_share_nothing(plan, connection)):
            self._warn(plan, f"shares no sample with the loader in another thread, because {why}")
        elif why := connection.session.why_alone(max(plan.keys.shard[1], own_rank().world_size)):
            self._warn(plan, f"shares nothing with its neighbours, because {why}")

    def _warn(self, plan: Plan, text: str) -> None:
        assert plan.share
        self._next_look = math.inf
        self.complaint = f"share={plan.share.name!r} {text}"
        warn(self.complaint, NotSharingWarning)


def _is_read_in_another_thread(connection: FeedConnection) -> bool:
    """Whether a loader in another thread of this process is within a pass of the same feed."""
    assert connection.sharing
    feed = connection.sharing.name, connection.sharing.order, connection.sharing.fingerprint
    own = weakref.ref(connection), threading.get_ident()
    reference, thread = _last_readers.get(feed, own)
    _last_readers[feed], other = own, reference()
    if not other or other is connection or thread == own[1]:
        return False
    return other.is_open and not other.state.is_resting


def _why_threads_share_nothing(plan: Plan, connection: FeedConnection) -> str | None:
    # Threads may also prefetch for one training run, which must not get a sample twice.
    why = (
        "the loaders of one process count as one job. If the threads are trials, as with Optuna's "
        "n_jobs, run each trial in a process of its own"
    )
    if plan.order != "fixed":
        return why
    # In a fixed order, two loaders of one job do share if torch would give them the same draws.
    condition = connection.session.why_loaders_have_no_hits()
    return condition and f"{why}. Even then, {condition}"


def order_kept(loader: str, why: str, option: str) -> str:
    """`option` is how the user would give the order up."""
    return (
        f"{loader} keeps its sampler's order (order='fixed'), because {why}. So it shares only "
        f"with jobs that read the same order at about the same time; with {option} it would share "
        "with jobs of any seed, offset and speed"
    )


def explained(mismatch: Mismatch, codec: Codec, is_vouched: bool) -> str:
    if isinstance(verdict := mismatch.cause, TaskError):
        return Failure.unpack(verdict.error, codec).summary
    if not isinstance(verdict, Verdict):
        return "its workers die on samples that another job's workers prepare"
    if verdict.repeats:
        return f"with the same seed, their code gives another {verdict.difference}"
    advice = f"If only its value varies, and harmlessly, {VOUCH}"
    if is_vouched:
        advice = "Its type varies too, so draw it from a generator that Potluck can seed"
    return (
        f"{verdict.difference} differs between two tries with the same seed, so it cannot be "
        f"compared. {advice}"
    )
