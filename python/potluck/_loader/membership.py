"""Puts a loader into the right feed before each pass, and takes it out of a wrong one."""

import os
import secrets
import weakref

from potluck._fingerprint import Fingerprint, Tables, fingerprint, first_difference
from potluck._loader import admission
from potluck._loader.admission import Admission
from potluck._loader.feed import Crew, Feed, History
from potluck._loader.notices import Notices
from potluck._loader.plan import Plan
from potluck._support.messages import Listing, Mismatch, Profile, Sharing
from potluck._workers.check import Verdict
from potluck._workers.pool import Processes, WorkerPool
from potluck._workers.probe import Findings, Probe
from potluck._workers.setup import WorkerConfig
from potluck.errors import InvalidArgument

# A job that the audit turns away tries this many other feeds, where jobs like it may be.
_VARIANTS = 8
# A finished loader stays in its feed, but a framework may keep any number of finished loaders.
_MAX_RESTING_FEEDS = 4

_histories: dict[tuple[str, str, bytes, str], History] = {}
_resting: list[weakref.ref[Feed]] = []
"""The feeds of this process that are between two passes. The first has rested longest."""
os.register_at_fork(after_in_child=_histories.clear)
os.register_at_fork(after_in_child=_resting.clear)


class Membership:
    def __init__(self) -> None:
        self.history = History()
        """The history in the last feed, or the one in a loaded state."""
        self.notices = Notices()
        self.sample_seconds = 0.0
        """How long a sample took the probe."""
        self._is_resumed = False
        self._feeds: weakref.WeakKeyDictionary[Feed, object] = weakref.WeakKeyDictionary()
        """Each open feed, with what it was joined for."""
        self._resting: Feed | None = None
        self._first_digest: bytes | None = None
        self._judged: tuple[object, Admission | None] = None, None
        self._variant = 0
        self._tables = Tables()

    def resume(self, history: History) -> None:
        self._close_resting()
        self.history, self._is_resumed = history, True

    def open_feeds(self) -> list[Feed]:
        return [feed for feed in list(self._feeds) if feed.close.alive]

    def close(self) -> None:
        for feed in self.open_feeds():
            feed.close()

    def release(self, feed: Feed) -> None:
        """End the workers of a pass. A shared feed is kept, with its window and its admission."""
        if not (feed.sharing and feed.close.alive):
            feed.close()
            return
        if feed.sharing.endpoint:
            # A Flight client has no workers of its own, so these stay until the next pass.
            feed.begin()
        else:
            feed.end_workers()
        self._close_resting()
        self._resting = feed
        _resting[:] = [it for it in _resting if (held := it()) and held.close.alive]
        _resting.append(weakref.ref(feed))
        if len(_resting) > _MAX_RESTING_FEEDS and (oldest := _resting.pop(0)()):
            oldest.close()

    def _close_resting(self) -> None:
        if self._resting:
            self._resting.close()
        self._resting = None

    def feed(self, plan: Plan, config: WorkerConfig) -> Feed | None:
        """A feed whose workers have the dataset as it is now. None: prepare in this process."""
        # The probe's process is reaped last, since it takes a while to end.
        with admission.probe_for(plan, is_due=bool(plan.share) and not self._first_digest) as probe:
            feed = self._shared_feed(plan, config, probe) if plan.share else None
        if not feed:
            self._close_resting()
        if not feed and (plan.workers.count or plan.replay):
            recipe = plan.recipe(is_shared=False)
            profile = Profile(seeds_together=recipe.seeds_together, timeout=plan.workers.timeout)
            feed = Feed(Crew(recipe, config, _pool(plan, None)), profile, bool(plan.record))
            self._feeds[feed] = None
        return feed

    def _shared_feed(self, plan: Plan, config: WorkerConfig, probe: Probe) -> Feed | None:
        own, collate = admission.pipeline(plan, self._tables), fingerprint(plan.collate_fn)
        subject = own.digest, collate.digest, plan.order, admission.weights_digest(plan)
        if self._judged[0] != subject:
            self._judged, self._variant = (subject, self._judge(plan, own, probe)), 0
        if not (admitted := self._judged[1]):
            return None
        self.sample_seconds = admitted.findings.seconds
        sharing = admitted.sharing(plan, self._variant)
        if self._variant >= _VARIANTS:
            sharing = sharing._replace(endpoint=None)
        crew = self._crew(plan, config, admitted, own.digest)
        purpose = _feed_key(sharing), sharing.job, reading(plan), plan.workers.timeout
        feed = self._resting
        if feed and feed.close.alive and self._feeds[feed] == purpose:
            self._resting = None
            _resting[:] = [it for it in _resting if it() is not feed]
            feed.start_workers(crew)
            return feed
        self._close_resting()
        try:
            feed = self._join(plan, crew, admitted, sharing)
        except InvalidArgument as error:
            if sharing.endpoint:
                raise
            self.notices.refused(plan, str(error))
            return None
        self._feeds[feed] = purpose
        return feed

    def _judge(self, plan: Plan, own: Fingerprint, probe: Probe) -> Admission | None:
        # What is vouched for is the dataset as it first was.
        self._first_digest = self._first_digest or own.digest
        is_as_vouched = bool(plan.vouched) and own.digest == self._first_digest
        verdict = admission.judge(plan, own, is_as_vouched, probe)
        if isinstance(verdict, str):
            self.notices.refused(plan, verdict)
            return None
        return verdict

    def note_mismatch(self, plan: Plan, feed: Feed, mismatch: Mismatch) -> None:
        """Leave the feed if the audit says so. The rest of the pass then finds another."""
        if mismatch.must_leave:
            feed.close()
            repeats = mismatch.verdict and Verdict.unpack(mismatch.verdict).repeats
            if repeats and not mismatch.was_admitted and self._variant + 1 < _VARIANTS:
                self._variant += 1
            else:
                # No other job has this number, so the job is alone, but `status` can say why.
                self._variant = _VARIANTS + secrets.randbits(64)
        self.notices.mismatched(plan, mismatch, feed.recipe.codec)

    def lend(self, plan: Plan, listing: Listing) -> Feed:
        """Lend the plan's workers to a feed, and take no part in it."""
        own = admission.pipeline(plan, self._tables)
        with admission.probe_for(plan, is_due=False) as probe:
            verdict = admission.judge(plan, own, bool(plan.vouched), probe)
        if isinstance(verdict, str):
            raise InvalidArgument(verdict)
        variants = [verdict.sharing(plan, variant) for variant in range(_VARIANTS)]
        for sharing in variants:
            if sharing.fingerprint == listing.fingerprint:
                crew = self._crew(plan, admission.config(plan, 0), verdict, own.digest)
                return self._join(plan, crew, verdict, sharing._replace(lends_only=True))
        difference = first_difference(dict(variants[0].parts), dict(listing.parts))
        raise InvalidArgument(f"the fingerprint here differs, in {difference}")

    def _crew(self, plan: Plan, config: WorkerConfig, admitted: Admission, digest: bytes) -> Crew:
        pool, tables = _pool(plan, None if plan.vouched else admitted.findings), self._tables
        recipe = admitted.recipe(plan)
        return Crew(recipe, config, pool, lambda: admission.pipeline(plan, tables).digest == digest)

    def _join(self, plan: Plan, crew: Crew, admitted: Admission, sharing: Sharing) -> Feed:
        history = _histories.setdefault(_feed_key(sharing), History())
        if self._is_resumed:
            history.cursor = history.cursor or self.history.cursor
            history.passes = max(history.passes, self.history.passes)
        history.has_had_company |= self.history.has_had_company
        self.history, self._is_resumed = history, False
        return Feed(crew, admitted.profile(plan), bool(plan.record), sharing, history)


def reading(plan: Plan) -> object:
    """What a hub is told when a trainer joins, and the script may change from pass to pass."""
    if not plan.share or plan.order != "any":
        return plan.order
    indices = plan.keys.span, plan.index_map and plan.index_map.digest
    return plan.order, indices, admission.weights_digest(plan)


def _feed_key(sharing: Sharing) -> tuple[str, str, bytes, str]:
    return sharing.name, sharing.order, sharing.fingerprint, str(sharing.endpoint)


def _pool(plan: Plan, findings: Findings | None) -> WorkerPool:
    if plan.workers.executor == "ray":
        from potluck._ray.pool import Actors

        return Actors(findings)
    return Processes(plan.workers.context)
