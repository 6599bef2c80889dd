"""Puts a loader into the right feed before each pass, and takes it out of a wrong one."""

import os
import secrets
import weakref

from potluck._fingerprint import Fingerprint, Tables, fingerprint, first_difference
from potluck._loader import admission
from potluck._loader.admission import Admission
from potluck._loader.feed import Feed, History
from potluck._loader.notices import Notices
from potluck._loader.plan import Plan
from potluck._messages import Listing, Mismatch, Profile, Sharing
from potluck._workers.check import Verdict
from potluck._workers.pool import Processes, WorkerPool
from potluck._workers.probe import Findings, Probe
from potluck.errors import InvalidArgument

# A job that the audit turns away tries this many other feeds, where jobs like it may be.
_VARIANTS = 8

_histories: dict[tuple[str, str, bytes, str], History] = {}
os.register_at_fork(after_in_child=_histories.clear)


class Membership:
    def __init__(self) -> None:
        self.kept: Feed | None = None
        """The feed whose workers outlive a pass."""
        self.history = History()
        """The history in the last feed, or the one in a loaded state."""
        self.notices = Notices()
        self._is_resumed = False
        self._kept_for: object = None
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self._first_digest: bytes | None = None
        self._judged: tuple[object, Admission | None] = None, None
        self._variant = 0
        self._tables = Tables()

    def resume(self, history: History) -> None:
        self.history, self._is_resumed = history, True

    def close(self) -> None:
        self.kept = None
        for feed in list(self._feeds):
            feed.close()

    def feed(self, plan: Plan, seed: int, may_keep: bool) -> Feed | None:
        """A feed whose workers have the dataset as it is now. None: prepare in this process."""
        # The probe's process is reaped last, since it takes a while to end.
        with admission.probe_for(plan, is_due=bool(plan.share) and not self._first_digest) as probe:
            return self._feed(plan, seed, may_keep, probe)

    def _feed(self, plan: Plan, seed: int, may_keep: bool, probe: Probe) -> Feed | None:
        admitted, keeps = None, False
        stamp = [plan.workers.count, plan.order, plan.index_map and plan.index_map.digest]
        if plan.share:
            own, collate = admission.pipeline(plan, self._tables), fingerprint(plan.collate_fn)
            subject = own.digest, collate.digest, plan.order, admission.weights_digest(plan)
            if self._judged[0] != subject:
                self._judged, self._variant = (subject, self._judge(plan, own, probe)), 0
            admitted, keeps = self._judged[1], not collate.opaque
            stamp += [subject, plan.keys.span]
        if may_keep and (kept := self.kept):
            if kept.close.alive and stamp == self._kept_for and not plan.places:
                return kept
            kept.turn += 1
            kept.close()
            self.kept = None
        feed = None
        if admitted:
            sharing = admitted.sharing(plan, self._variant)
            if self._variant >= _VARIANTS:
                sharing = sharing._replace(endpoint=None)
            try:
                feed = self._join(plan, seed, admitted, sharing, own.digest)
            except InvalidArgument as error:
                if sharing.endpoint:
                    raise
                self.notices.refused(plan, str(error))
        if not feed and (plan.workers.count or plan.replay):
            feed = self._work_alone(plan, seed)
        if feed:
            self._feeds.add(feed)
            if may_keep and (plan.workers.persistent or (keeps and feed.sharing)):
                self.kept, self._kept_for = feed, stamp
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
        self.notices.mismatched(plan, mismatch, feed.recipe.plain_only)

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
                return self._join(plan, 0, verdict, sharing._replace(lends_only=True), own.digest)
        difference = first_difference(dict(variants[0].parts), dict(listing.parts))
        raise InvalidArgument(f"the fingerprint here differs, in {difference}")

    def _join(
        self, plan: Plan, seed: int, admitted: Admission, sharing: Sharing, digest: bytes
    ) -> Feed:
        key = sharing.name, sharing.order, sharing.fingerprint, str(sharing.endpoint)
        history, tables = _histories.setdefault(key, History()), self._tables
        if self._is_resumed:
            history.cursor = history.cursor or self.history.cursor
            history.passes = max(history.passes, self.history.passes)
        history.has_had_company |= self.history.has_had_company
        self.history, self._is_resumed = history, False
        return Feed(
            admitted.recipe(plan),
            admission.config(plan, seed),
            _pool(plan, None if plan.vouched else admitted.findings),
            admitted.profile(plan),
            wants_origins=bool(plan.record),
            sharing=sharing,
            history=history,
            is_unchanged=lambda: admission.pipeline(plan, tables).digest == digest,
        )

    def _work_alone(self, plan: Plan, seed: int) -> Feed:
        recipe, config = plan.recipe(is_shared=False), admission.config(plan, seed)
        profile = Profile(seeds_together=recipe.seeds_together, timeout=plan.workers.timeout)
        return Feed(recipe, config, _pool(plan, None), profile, bool(plan.record))


def _pool(plan: Plan, findings: Findings | None) -> WorkerPool:
    if plan.workers.executor == "ray":
        from potluck._ray.pool import Actors

        return Actors(findings)
    return Processes(plan.workers.context)
