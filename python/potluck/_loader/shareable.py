"""Whether a pipeline may be shared, and the name of the feed that it then belongs in."""

import dataclasses
import hashlib
import multiprocessing
from typing import NamedTuple

from potluck._fingerprint import Fingerprint, Tables, fingerprint, only_seeds
from potluck._frameworks.ranks import own_rank
from potluck._loader import base
from potluck._loader.index_map import held_indices
from potluck._loader.plan import Plan
from potluck._loader.sources import source_of
from potluck._support.messages import Profile, Sharing
from potluck._workers.probe import Findings, Probe
from potluck._workers.recipe import Recipe

_VOUCH = ". If it is the same in every trainer, vouch for that with fingerprint="
_HISTORY_KEYS = 32


class Shareable(NamedTuple):
    """A pipeline that may be shared."""

    parts: dict[str, str]
    """What its feed's name is made of, beside the outline."""
    outline: dict[str, str]
    findings: Findings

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

    def recipe(self, plan: Plan) -> Recipe:
        return dataclasses.replace(
            plan.recipe(True),
            ignores_seed=self.findings.ignores_seed,
            kept_suffixes=self.findings.kept_suffixes,
            period=source_of(plan).key_period(plan),
        )

    def profile(self, plan: Plan) -> Profile:
        of_source = source_of(plan).profile(plan)
        return of_source._replace(
            seeds_together=plan.recipe(True).seeds_together,
            repeats=self.findings.ignores_seed,
            timeout=plan.workers.timeout,
            window_limit=plan.share.window_limit if plan.share else None,
        )


def pipeline(plan: Plan, tables: Tables) -> Fingerprint:
    is_audited = not source_of(plan).is_endless
    counted = None if is_audited and only_seeds(plan.worker_init_fn) else plan.worker_init_fn
    # A `worker_init_fn` that does more than seed can read any setting that the dataset holds.
    dataset = fingerprint(plan.dataset, tables=tables, audited=is_audited and counted is None)
    setup = fingerprint(counted, "worker_init_fn", audited=is_audited)
    opaque = dataset.opaque or setup.opaque
    return Fingerprint(dataset.digest + setup.digest, opaque, dataset.outline | setup.outline)


def probe_for(plan: Plan, is_due: bool) -> Probe:
    """The probe of a pipeline. Its process usually starts when its findings are asked for.

    With `is_due` it starts at once, and runs while the fingerprint is taken. That is safe only if
    the loader would fork workers anyway, whatever the fingerprint says.
    """
    workers, source = plan.workers, source_of(plan)
    # A Ray node is compared with the trainer's host on several samples. Otherwise one will do.
    keys = source.probe_keys(plan, 3 if workers.executor else 1)
    others, config = source.probe_keys(plan, _HISTORY_KEYS), source.worker_config(plan, 0)
    probe = Probe(workers.context, plan.recipe(True), config, keys, others, workers.timeout)
    forks = workers.count and not workers.executor and workers.context.get_start_method() == "fork"
    if is_due and keys and forks and not multiprocessing.current_process().daemon:
        probe.start()
    return probe


def judge(
    plan: Plan, own: Fingerprint, unchanged_since_first_pass: bool, probe: Probe
) -> Shareable | str:
    """The pipeline as it may be shared, or the reason why it may not."""
    recipe, vouched, source = plan.recipe(True), plan.vouched, source_of(plan)
    if source.why_not_shared:
        return source.why_not_shared
    if own.opaque and not vouched:
        return own.opaque + _VOUCH
    if multiprocessing.current_process().daemon and not plan.workers.executor:
        return "a daemonic process cannot start the processes that run a shared dataset"
    findings = Findings([]) if source.is_endless else probe.findings()
    if findings.objection:
        return findings.objection
    if findings.changes_itself and not plan.workers.count:
        return (
            f"reading a sample changes the dataset ({findings.changes_itself}), and without "
            "workers the script may rely on seeing that. With num_workers=1 it can share"
        )
    if findings.varying and not vouched:
        return f"{findings.varying} differs between two tries with the same seed{_VOUCH}"
    parts = {"fingerprint=": _text(vouched), "__getitems__": str(recipe.fetches_batches)}
    # `fingerprint=` vouches for the dataset as it first was, and not for what a script makes of it.
    if vouched and unchanged_since_first_pass:
        parts["indices"], outline = _text(fingerprint(held_indices(plan.dataset)).digest), {}
    else:
        parts["the pipeline"], outline = _text(own.digest), own.outline
    return Shareable(parts | source.feed_parts(plan), outline, findings)


def _digest(plain: object) -> bytes:
    return hashlib.blake2b(repr(plain).encode(), digest_size=16).digest()


def _text(plain: object) -> str:
    return f"#{_digest(plain).hex()}"
