"""Decides, before each pass, which feed a loader belongs in, and says why if in none."""

import dataclasses
import hashlib
import multiprocessing
import os
import secrets
import weakref
from typing import NamedTuple

from potluck._fingerprint import Fingerprint, Tables, fingerprint
from potluck._loader import base
from potluck._loader.feed import Feed, History
from potluck._loader.plan import Plan
from potluck._log import warn
from potluck._messages import Listing, Sharing
from potluck._workers.child import WorkerConfig
from potluck._workers.pool import Processes, WorkerPool
from potluck._workers.probe import Findings, probe
from potluck._workers.recipe import Recipe
from potluck.errors import InvalidArgument

_VOUCH = ". If it is the same in every trainer, vouch for that with fingerprint="
_JOB_SALT = secrets.randbits(64)

_histories: dict[tuple[str, str, bytes, str], History] = {}
os.register_at_fork(after_in_child=_histories.clear)


class _Admission(NamedTuple):
    """The feed that a dataset with some fingerprint may join."""

    sharing: Sharing
    findings: Findings


class Membership:
    def __init__(self) -> None:
        self.kept: Feed | None = None
        """The feed whose workers outlive a pass."""
        self.history = History()
        """The history in the last feed, or the one in a loaded state."""
        self._is_resumed = False
        self._kept_for: object = None
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self._first_digest: bytes | None = None
        self._judged: tuple[object, _Admission | None] = None, None
        self._tables = Tables()
        self._warned: set[str] = set()

    def resume(self, history: History) -> None:
        self.history, self._is_resumed = history, True

    def close(self) -> None:
        self.kept = None
        for feed in list(self._feeds):
            feed.close()

    def feed(self, plan: Plan, seed: int, may_keep: bool) -> Feed | None:
        """A feed whose workers have the dataset as it is now. None: prepare in this process."""
        admission, keeps, stamp = None, False, [plan.workers.count, plan.order]
        if plan.share:
            pipeline, collate = _pipeline(plan, self._tables), fingerprint(plan.collate_fn)
            if self._judged[0] != (pipeline.digest, plan.order):
                verdict = self._judge(plan, pipeline)
                if isinstance(verdict, str):
                    self._refuse(plan, verdict)
                else:
                    admission = verdict
                self._judged = (pipeline.digest, plan.order), admission
            admission, keeps = self._judged[1], not collate.opaque
            stamp += [pipeline.digest, collate.digest]
        if may_keep and (kept := self.kept):
            if kept.close.alive and stamp == self._kept_for:
                return kept
            kept.turn += 1
            kept.close()
            self.kept = None
        feed = None
        if admission:
            try:
                feed = self._join(plan, seed, admission, pipeline.digest)
            except InvalidArgument as error:
                if admission.sharing.endpoint:
                    raise
                self._refuse(plan, str(error))
        if not feed and (plan.workers.count or plan.replay):
            recipe, config = plan.recipe(is_shared=False), _config(plan, seed)
            pool, records = _pool(plan, None), bool(plan.record)
            feed = Feed(recipe, config, pool, None, History(), lambda: True, records)
        if feed:
            self._feeds.add(feed)
            if may_keep and (plan.workers.persistent or (keeps and feed.sharing)):
                self.kept, self._kept_for = feed, stamp
        return feed

    def lend(self, plan: Plan, listing: Listing) -> Feed:
        """Lend the plan's workers to a feed, and take no part in it."""
        pipeline = _pipeline(plan, self._tables)
        verdict = self._judge(plan, pipeline)
        if isinstance(verdict, str):
            raise InvalidArgument(verdict)
        if verdict.sharing.fingerprint != listing.fingerprint:
            differing = sorted(
                {name for name, _ in set(verdict.sharing.parts) ^ set(listing.parts)}
            )
            raise InvalidArgument(f"the fingerprint here differs, in {differing!s:.500}")
        sharing = verdict.sharing._replace(lends_only=True)
        return self._join(plan, 0, verdict._replace(sharing=sharing), pipeline.digest)

    def _join(self, plan: Plan, seed: int, admission: _Admission, digest: bytes) -> Feed:
        sharing, findings, tables = *admission, self._tables
        key = sharing.name, sharing.order, sharing.fingerprint, str(sharing.endpoint)
        history = _histories.setdefault(key, History())
        if self._is_resumed:
            history.cursor = history.cursor or self.history.cursor
            history.passes = max(history.passes, self.history.passes)
        history.has_had_company |= self.history.has_had_company
        self.history, self._is_resumed = history, False

        def is_unchanged() -> bool:
            return _pipeline(plan, tables).digest == digest

        recipe = dataclasses.replace(plan.recipe(True), ignores_seed=findings.ignores_seed)
        pool, records = _pool(plan, None if plan.vouched else findings), bool(plan.record)
        return Feed(recipe, _config(plan, seed), pool, sharing, history, is_unchanged, records)

    def _judge(self, plan: Plan, pipeline: Fingerprint) -> _Admission | str:
        """The feed to join, or why there is none."""
        assert plan.share
        recipe, vouched, length = plan.recipe(True), plan.vouched, base.length_of(plan.dataset)
        self._first_digest = self._first_digest or pipeline.digest
        if plan.is_stream and plan.order != "latest":
            return "an iterable dataset is shared only under order='latest'"
        if pipeline.opaque and not vouched:
            return pipeline.opaque + _VOUCH
        if multiprocessing.current_process().daemon and not plan.workers.executor:
            return "a daemonic process cannot start the processes that run a shared dataset"
        parts: dict[str, object] = {"fingerprint=": vouched, "__getitems__": recipe.fetches_batches}
        if plan.order == "any":
            parts["length"] = len(getattr(plan.keys.sampler, "data_source", plan.dataset))
        findings = Findings([])
        if not plan.is_stream:
            keys = sorted({0, length // 2, length - 1}) if length else []
            config = _config(plan, 0)
            findings = probe(plan.workers.context, recipe, config, keys, plan.workers.timeout)
            if why := _objection(findings, recipe, vouched):
                return why
            parts["samples"] = None if vouched else findings.digest
        # What is vouched for is the dataset as it first was.
        is_as_vouched = vouched and pipeline.digest == self._first_digest
        key = _digest([parts, None if is_as_vouched else pipeline.digest])
        parts |= {} if is_as_vouched else pipeline.outline
        named = [(name, _digest(part)[:4].hex()) for name, part in parts.items()]
        share, job = plan.share, _JOB_SALT ^ os.getpid()
        sharing = Sharing(
            share.name, plan.order, key, share.window_bytes, named, length, share.endpoint, job
        )
        return _Admission(sharing, findings)

    def _refuse(self, plan: Plan, why: str) -> None:
        if plan.share and why not in self._warned:
            self._warned.add(why)
            warn(f"share={plan.share.name!r} has no effect, and this loader works alone: {why}")


def _objection(findings: Findings, recipe: Recipe, vouched: str | None) -> str | None:
    if not findings.has_rows:
        return "dataset.__getitems__ does not return a list of samples"
    if findings.varying and not vouched:
        return f"{findings.varying} differs between two tries with the same seed{_VOUCH}"
    return None


def _pipeline(plan: Plan, tables: Tables) -> Fingerprint:
    dataset = fingerprint(plan.dataset, tables=tables)
    setup = fingerprint(plan.worker_init_fn, "worker_init_fn")
    opaque = dataset.opaque or setup.opaque
    return Fingerprint(dataset.digest + setup.digest, opaque, dataset.outline | setup.outline)


def _digest(plain: object) -> bytes:
    return hashlib.blake2b(repr(plain).encode(), digest_size=16).digest()


def _config(plan: Plan, seed: int) -> WorkerConfig:
    is_endless = plan.order == "latest"
    return WorkerConfig(0, plan.workers.count, seed, os.getpid(), base.HAS_TORCH, is_endless)


def _pool(plan: Plan, findings: Findings | None) -> WorkerPool:
    if plan.workers.executor == "ray":
        from potluck._ray.pool import Actors

        return Actors(findings)
    return Processes(plan.workers.context)
