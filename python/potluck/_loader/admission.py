"""Which feed a pipeline belongs in, or why it belongs in none."""

import dataclasses
import hashlib
import multiprocessing
import os
from typing import NamedTuple

import numpy as np

from potluck._fingerprint import Fingerprint, Tables, fingerprint, only_seeds
from potluck._frameworks.ranks import own_rank
from potluck._loader import base
from potluck._loader.index_map import held_indices
from potluck._loader.plan import Plan
from potluck._support.messages import Profile, Sharing
from potluck._workers.probe import Findings, Probe
from potluck._workers.recipe import Recipe
from potluck._workers.setup import WorkerConfig

_VOUCH = ". If it is the same in every trainer, vouch for that with fingerprint="
_AUDIT_KEYS = 256
_HISTORY_KEYS = 32


class Admission(NamedTuple):
    """A pipeline that may be shared."""

    parts: dict[str, str]
    """What its feed's name is made of, beside the outline."""
    outline: dict[str, str]
    findings: Findings

    def sharing(self, plan: Plan, variant: int) -> Sharing:
        """`variant` tells apart pipelines that look alike, and that the audit found to differ."""
        assert plan.share
        parts = {**self.parts, "samples": _text(variant)}
        order, share = "drawn" if plan.is_drawn else plan.order, plan.share
        # The first difference is the one that is reported, and the outline's are the most exact.
        named = {"fingerprint=": parts["fingerprint="], **self.outline}
        named |= {name: text[:9] if text[0] == "#" else text for name, text in parts.items()}
        length, job = base.length_of(plan.dataset), own_rank().job
        key, listed = _digest(parts), list(named.items())
        return Sharing(
            share.name, order, key, share.window_bytes, listed, length, share.endpoint, job
        )

    def recipe(self, plan: Plan) -> Recipe:
        period = _span(plan) if plan.order == "any" else 0
        return dataclasses.replace(
            plan.recipe(True),
            ignores_seed=self.findings.ignores_seed,
            kept_suffixes=self.findings.kept_suffixes,
            period=period,
        )

    def profile(self, plan: Plan) -> Profile:
        return Profile(
            samples=_span(plan) if plan.order == "any" else 0,
            map=plan.index_map.ids if plan.index_map else None,
            weights=plan.keys.weights() if plan.is_drawn else None,
            seeds_together=plan.recipe(True).seeds_together,
            is_audited=plan.order != "latest",
            is_shuffled=plan.order == "any",
            repeats=self.findings.ignores_seed,
            audit_keys=_audit_keys(plan),
            timeout=plan.workers.timeout,
            window_limit=plan.share.window_limit if plan.share else None,
        )


def pipeline(plan: Plan, tables: Tables) -> Fingerprint:
    is_audited = plan.order != "latest"
    counted = None if is_audited and only_seeds(plan.worker_init_fn) else plan.worker_init_fn
    # A `worker_init_fn` that does more than seed can read any setting that the dataset holds.
    dataset = fingerprint(plan.dataset, tables=tables, audited=is_audited and counted is None)
    setup = fingerprint(counted, "worker_init_fn", audited=is_audited)
    opaque = dataset.opaque or setup.opaque
    return Fingerprint(dataset.digest + setup.digest, opaque, dataset.outline | setup.outline)


def probe_for(plan: Plan, is_due: bool) -> Probe:
    """One that `is_due` starts at once where that is safe, so that it runs beside the fingerprint.

    It is safe if the loader would fork workers anyway, whatever the fingerprint says.
    """
    workers = plan.workers
    keys = [] if plan.is_stream or not plan.share else _probe_keys(plan)
    others = _spread_keys(plan, _HISTORY_KEYS) if keys else []
    recipe = plan.recipe(True)
    probe = Probe(workers.context, recipe, config(plan, 0), keys, others, workers.timeout)
    forks = workers.count and not workers.executor and workers.context.get_start_method() == "fork"
    if is_due and keys and forks and not multiprocessing.current_process().daemon:
        probe.start()
    return probe


def judge(plan: Plan, own: Fingerprint, is_as_vouched: bool, probe: Probe) -> Admission | str:
    """`is_as_vouched` says that `fingerprint=` stands for the dataset as it is now."""
    recipe, vouched = plan.recipe(True), plan.vouched
    if plan.is_stream and plan.order != "latest":
        return "an iterable dataset is shared only under order='latest'"
    if own.opaque and not vouched:
        return own.opaque + _VOUCH
    if multiprocessing.current_process().daemon and not plan.workers.executor:
        return "a daemonic process cannot start the processes that run a shared dataset"
    findings = Findings([]) if plan.is_stream else probe.findings()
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
    if is_as_vouched:
        parts["indices"] = _text(fingerprint(held_indices(plan.dataset)).digest)
    else:
        parts["the pipeline"] = _text(own.digest)
    if plan.order == "any":
        parts["length"] = str(_span(plan))
    if plan.is_drawn:
        parts["sampler.weights"] = _text(weights_digest(plan))
    return Admission(parts, {} if is_as_vouched else own.outline, findings)


def weights_digest(plan: Plan) -> bytes:
    return hashlib.blake2b(plan.keys.weights().data).digest() if plan.is_drawn else b""


def config(plan: Plan, seed: int, seeds_as_torch: bool = False) -> WorkerConfig:
    is_endless, count = plan.order == "latest", plan.workers.count
    return WorkerConfig(0, count, seed, os.getpid(), base.HAS_TORCH, is_endless, seeds_as_torch)


def _span(plan: Plan) -> int:
    """Under `order="any"`, every key of the feed's dataset lies below this."""
    return plan.index_map.length if plan.index_map else plan.keys.span or 0


def _probe_keys(plan: Plan) -> list[int]:
    """A Ray node is compared with the trainer's host on several samples. Otherwise one will do."""
    return _spread_keys(plan, 3 if plan.workers.executor else 1)


def _spread_keys(plan: Plan, count: int) -> list[int]:
    own = plan.index_map.keys if plan.index_map else range(base.length_of(plan.dataset) or 0)
    places = {step * (len(own) - 1) // max(count - 1, 1) for step in range(count)}
    return [int(own[place]) for place in sorted(places)] if len(own) else []


def _audit_keys(plan: Plan) -> list[int]:
    """Keys that the job may read. Of another sampler's nothing is known, and none is guessed."""
    rng, span = np.random.default_rng(), plan.keys.span
    if plan.index_map:
        own = plan.index_map.keys
    elif len(weights := plan.keys.weights()):
        own = np.flatnonzero(weights).astype(np.uint32)
    else:
        return rng.integers(span, size=_AUDIT_KEYS).tolist() if span else []
    return rng.choice(own, _AUDIT_KEYS).tolist() if len(own) else []


def _digest(plain: object) -> bytes:
    return hashlib.blake2b(repr(plain).encode(), digest_size=16).digest()


def _text(plain: object) -> str:
    return f"#{_digest(plain).hex()}"
