"""Whether a pipeline may be shared, and the name of the feed that it then belongs in."""

import dataclasses
import hashlib
import json
import multiprocessing
import secrets
from typing import NamedTuple

from potluck._fingerprint import ConfigReads, ConfigWatch, Fingerprint, Tables, fingerprint
from potluck._frameworks.accelerate_samplers import RankShuffle
from potluck._frameworks.ranks import own_rank
from potluck._loader import base
from potluck._loader.arguments import may_reorder
from potluck._loader.index_map import held_indices
from potluck._loader.plan import Plan
from potluck._loader.sources import source_of
from potluck._objects.methods import narrowed
from potluck._support.log import VOUCH
from potluck._support.messages import Listing, Profile, Sharing
from potluck._workers.probe import Probe
from potluck._workers.recipe import PartialConfigs, Recipe
from potluck._workers.trial import Findings

_VOUCH = f". If it is the same in every trainer, {VOUCH}"
_HISTORY_KEYS = 32
_CONFIG_READS = "the settings that it was seen to read"


class Shareable(NamedTuple):
    """A pipeline that may be shared."""

    parts: dict[str, str]
    """What its feed's name is made of, beside the outline."""
    outline: dict[str, str]
    findings: Findings
    identity: bytes
    """Equal for two loaders of this process only if they surely have the same pipeline."""

    def sharing(self, plan: Plan, group: str) -> Sharing:
        """`group` separates jobs with one fingerprint, if the audit found that they differ."""
        assert plan.share
        parts = {**self.parts, "samples": _text(group)}
        order, share = source_of(plan).feed_order, plan.share
        # The first difference is the one that is reported, and the outline's are the most exact.
        named = {"fingerprint=": parts["fingerprint="], **self.outline}
        named |= {name: text[:9] if text[0] == "#" else text for name, text in parts.items()}
        length, job = base.length_of(plan.dataset), own_rank().job
        key, listed = _digest(parts), list(named.items())
        return Sharing(
            share.name, order, key, share.window_bytes, listed, length, share.endpoint, job
        )

    def profile(self, plan: Plan) -> Profile:
        of_source = source_of(plan).profile(plan)
        share, is_fixed = plan.share, source_of(plan).feed_order in ("fixed", "stream")
        assert share
        is_accelerates_shuffle = RankShuffle.of(plan.keys.source) is not None
        return of_source._replace(
            seeds_together=plan.recipe(True).seeds_together,
            repeats=self.findings.ignores_seed,
            may_reorder=may_reorder(plan.keys, plan.dataset) or is_accelerates_shuffle,
            timeout=plan.workers.timeout,
            window_limit=share.window_limit,
            # In any other order, a job can use the window's rows however far behind it is.
            lets_window_grow=is_fixed and not share.is_window_given,
        )


class Pipeline:
    """A loader's dataset and `worker_init_fn`, with what has been found out by running them."""

    def __init__(self) -> None:
        self.config_reads: ConfigReads = frozenset()
        self._init_has_effect = False
        self._tables, self._own_name = Tables(), secrets.token_bytes(16)
        self._first_digest: bytes | None = None
        self._judged: tuple[object, Shareable | str] = None, ""
        """What was judged last, and the result."""

    @classmethod
    def like(cls, listing: Listing) -> "Pipeline":
        """For a lender, which must count the settings that the feed's trainers do."""
        pipeline = cls()
        pipeline.config_reads = frozenset(json.loads(dict(listing.parts).get(_CONFIG_READS, "[]")))
        return pipeline

    def fingerprint(self, plan: Plan) -> Fingerprint:
        if plan.is_finite_stream:
            return self._of_finite_stream(plan)
        # An endless stream cannot be probed or audited, so nothing of it is left out.
        if not (self._init_has_effect or source_of(plan).is_endless):
            return fingerprint(plan.dataset, tables=self._tables, config_reads=self.config_reads)
        # Such a `worker_init_fn` may have read any setting that the dataset holds.
        return _with_init(fingerprint(plan.dataset, tables=self._tables), plan)

    def _of_finite_stream(self, plan: Plan) -> Fingerprint:
        """No probe reads a stream, so `worker_init_fn` always counts. And a batch cannot be read
        again, so a config counts in full if watching it could make the stream fail."""
        while True:
            own = fingerprint(plan.dataset, tables=self._tables, config_reads=self.config_reads)
            if not (marks := ConfigWatch(own.configs).risky_marks - self.config_reads):
                return _with_init(own, plan)
            self.config_reads |= marks

    def probe(self, plan: Plan) -> Probe:
        """The probe's process usually starts when its findings are asked for.

        The first one starts at once, and runs while the fingerprint is taken. That is safe only if
        the loader would fork workers anyway, whatever the fingerprint says. It would be wasted if
        the loader is a rebuilt one, whose findings are known.
        """
        workers, source = plan.workers, source_of(plan)
        # A Ray node is compared with the trainer's host on several samples. Otherwise one will do.
        keys = source.probe_keys(plan, 3 if workers.executor else 1)
        others, config = source.probe_keys(plan, _HISTORY_KEYS), source.worker_config(plan, 0)
        recipe = dataclasses.replace(plan.recipe(True), config_reads=self.config_reads)
        probe = Probe(workers.context, recipe, config, keys, others, workers.timeout)
        forks = not workers.executor and workers.context.get_start_method() == "fork"
        may_fork = forks and workers.count and not multiprocessing.current_process().daemon
        if may_fork and keys and self._judged[0] is None and not probe.may_be_known():
            probe.start()
        return probe

    def judge(self, plan: Plan, probe: Probe) -> tuple[Fingerprint, Shareable | str]:
        """The fingerprint, and how the pipeline may be shared or why it may not. The second is
        the same object for as long as the pipeline stays the same."""
        own, init, source = self.fingerprint(plan), _of_init(plan), source_of(plan)
        others = init.digest, fingerprint(plan.collate_fn).digest
        subject = own.digest, others, source, source.feed_parts(plan)
        if self._judged[0] == subject:
            return own, self._judged[1]
        why_not = _why_not_probed(plan, own)
        # A rebuilt loader takes over the findings and the admission. But what a fingerprint cannot
        # read, or what runs on Ray, may be different in the next loader.
        is_certain = not (own.opaque or init.opaque or plan.workers.executor)
        identity = own.digest + init.digest + (b"" if is_certain else self._own_name)
        if why_not or plan.is_stream:
            findings = Findings([])
        else:
            findings = probe.findings_for((identity, others))
        if findings.config_reads - self.config_reads:
            # The entries that count now may hold more configs, which this probe has not watched.
            self.config_reads |= findings.config_reads
            with self.probe(plan) as next_probe:
                return self.judge(plan, next_probe)
        if findings.init_has_effect and not self._init_has_effect:
            self._init_has_effect = True
            return self.judge(plan, probe)
        identity += self._own_name if findings.init_reads_config else b""
        self._first_digest = self._first_digest or own.digest
        why_not = why_not or _why_not_shared(plan, findings)
        self._judged = subject, why_not or self._shareable(plan, own, findings, identity)
        return own, self._judged[1]

    def recipe(self, plan: Plan, own: Fingerprint, shareable: Shareable) -> Recipe:
        return dataclasses.replace(
            plan.recipe(True),
            ignores_seed=shareable.findings.ignores_seed,
            splits_batches=shareable.findings.batching.is_separable,
            kept_suffixes=shareable.findings.kept_suffixes,
            period=source_of(plan).key_period(plan),
            config_reads=self.config_reads,
            configs=PartialConfigs([] if self._is_vouched(plan, own) else own.configs),
        )

    def _is_vouched(self, plan: Plan, own: Fingerprint) -> bool:
        """`fingerprint=` covers the dataset as it first was, and not what a script makes of it."""
        return bool(plan.vouched) and own.digest == self._first_digest

    def _shareable(
        self, plan: Plan, own: Fingerprint, findings: Findings, identity: bytes
    ) -> Shareable:
        fetches_batches = plan.recipe(True).fetches_batches
        parts = {"fingerprint=": _text(plan.vouched), "__getitems__": str(fetches_batches)}
        if self._is_vouched(plan, own):
            parts["indices"], outline = _text(fingerprint(held_indices(plan.dataset)).digest), {}
        else:
            parts["the pipeline"], outline = _text(own.digest), own.outline
            if self.config_reads:
                parts[_CONFIG_READS] = json.dumps(sorted(self.config_reads))
        return Shareable(parts | source_of(plan).feed_parts(plan), outline, findings, identity)


def _of_init(plan: Plan) -> Fingerprint:
    return fingerprint(narrowed(plan.worker_init_fn), "worker_init_fn")


def _with_init(dataset: Fingerprint, plan: Plan) -> Fingerprint:
    init = _of_init(plan)
    opaque, outline = dataset.opaque or init.opaque, dataset.outline | init.outline
    return Fingerprint(dataset.digest + init.digest, opaque, outline, dataset.configs)


def _why_not_probed(plan: Plan, own: Fingerprint) -> str | None:
    if why := source_of(plan).why_not_shared(plan):
        return why
    if own.opaque and not plan.vouched:
        return own.opaque + _VOUCH
    if multiprocessing.current_process().daemon and not plan.workers.executor:
        return (
            "a daemonic process cannot start the processes that run a shared dataset. In place of "
            "a multiprocessing.Pool, use a concurrent.futures.ProcessPoolExecutor"
        )
    return None


def _why_not_shared(plan: Plan, findings: Findings) -> str | None:
    if findings.objection:
        return findings.objection
    if findings.batching.dependent and source_of(plan).feed_order != "fixed":
        return (
            f"{findings.batching.dependent} depends on the other samples in its batch, as padding "
            "to the longest does, and order='any' would mix samples of several batches. Move that "
            "step from __getitems__ to collate_fn"
        )
    if findings.changes_itself and not plan.workers.count:
        return (
            f"reading a sample changes the dataset ({findings.changes_itself}), and without "
            "workers the script may rely on seeing that. With num_workers=1 it can share"
        )
    if findings.varying and not plan.vouched:
        return f"{findings.varying} differs between two tries with the same seed{_VOUCH}"
    return None


def _digest(plain: object) -> bytes:
    return hashlib.blake2b(repr(plain).encode(), digest_size=16).digest()


def _text(plain: object) -> str:
    return f"#{_digest(plain).hex()}"
