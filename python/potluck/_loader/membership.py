"""Decides, before each pass, which feed a loader belongs in, and says why if in none."""

import dataclasses
import hashlib
import multiprocessing
import os
import weakref
from typing import Any

from potluck._fingerprint import Fingerprint, Tables, fingerprint
from potluck._loader import arguments, base, sampling
from potluck._loader.feed import Feed, History, Sharing
from potluck._log import warn
from potluck._workers.child import Badge
from potluck._workers.crew import Crew, Processes
from potluck._workers.probe import Proof, probe
from potluck._workers.recipe import Recipe, has_getitems
from potluck.errors import InvalidArgument

_VOUCH = ". If it is the same in every trainer, vouch for that with fingerprint="


def recipe_of(loader: Any, order: str, is_shared: bool) -> Recipe:
    batched = loader.batch_sampler is not None
    default = base.default_collate if batched else base.default_convert
    fetches_batches = batched and has_getitems(loader.dataset)
    is_repeatable = order == "fixed" and (is_shared or loader.seed is not None)
    endpoint = arguments.endpoint(loader) if is_shared else None
    return Recipe(
        dataset=loader.dataset,
        collate_fn=None if loader.collate_fn in (None, default) else loader.collate_fn,
        worker_init_fn=loader.worker_init_fn if loader.num_workers else None,
        batched=batched,
        fetches_batches=fetches_batches,
        seeds_each_sample=is_repeatable and not fetches_batches,
        plain_only=endpoint is not None and not endpoint.allow_pickle,
    )


def _pipeline(recipe: Recipe, tables: Tables) -> Fingerprint:
    dataset = fingerprint(recipe.dataset, tables=tables)
    setup = fingerprint(recipe.worker_init_fn, "worker_init_fn")
    opaque = dataset.opaque or setup.opaque
    return Fingerprint(dataset.digest + setup.digest, opaque, dataset.outline | setup.outline)


class Membership:
    def __init__(self, order: str) -> None:
        self._order = order
        self.kept: Feed | None = None
        """The feed whose workers outlive a pass."""
        self.history = History()
        """Of the last feed, or from a stored state."""
        self._is_resumed = False
        self._kept_for: object = None
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self._first_digest: bytes | None = None
        self._verdict: tuple[bytes, Sharing | None] | None = None
        self._tables = Tables()
        self._warned: set[str] = set()

    def resume(self, history: History) -> None:
        self.history, self._is_resumed = history, True

    def close(self) -> None:
        self.kept = None
        for feed in list(self._feeds):
            feed.close()

    def feed(self, loader: Any, seed: int, may_keep: bool = True) -> Feed | None:
        """A feed whose workers have the dataset as it is now. None: prepare in this process."""
        recipe = recipe_of(loader, self._order, is_shared=True)
        badge = self._badge(loader, seed)
        pipeline = sharing = None
        stamp: object = loader.num_workers
        keeps = loader.persistent_workers
        if loader.share:
            pipeline, collate = _pipeline(recipe, self._tables), fingerprint(recipe.collate_fn)
            sharing = self._sharing(loader, recipe, badge, pipeline)
            stamp = loader.num_workers, pipeline.digest, collate.digest
            keeps = keeps or (sharing and not collate.opaque)

        if may_keep and self.kept:
            if self.kept.close.alive and stamp == self._kept_for:
                return self.kept
            self.kept.user = None
            self.kept.close()
            self.kept = None
        feed = self._join(loader, recipe, badge, sharing, pipeline)
        if feed:
            self._feeds.add(feed)
            try:
                feed.start_workers()
            except BaseException:
                feed.close()
                raise
            if may_keep and (loader.persistent_workers or (keeps and feed.sharing)):
                self.kept, self._kept_for = feed, stamp
        return feed

    def lend(self, loader: Any, fingerprint: bytes, parts: list[tuple[str, str]]) -> Feed:
        """Lend the loader's workers to the feed with this fingerprint, and take no part in it."""
        recipe, badge = recipe_of(loader, self._order, is_shared=True), self._badge(loader, 0)
        pipeline = _pipeline(recipe, self._tables)
        self._first_digest = pipeline.digest
        sharing = self._judge(loader, recipe, badge, pipeline)
        if isinstance(sharing, str):
            raise InvalidArgument(sharing)
        if sharing.fingerprint != fingerprint:
            differing = sorted({name for name, _ in set(sharing.parts) ^ set(parts)})
            raise InvalidArgument(f"the fingerprint here differs, in {differing!s:.500}")
        sharing = dataclasses.replace(sharing, lends_only=True)
        feed = Feed(recipe, badge, _crew(loader, sharing), sharing, lambda: True)
        feed.start_workers()
        return feed

    def _badge(self, loader: Any, seed: int) -> Badge:
        return Badge(
            number=0,
            num_workers=loader.num_workers,
            seed=seed,
            trainer_pid=os.getpid(),
            uses_torch=base.HAS_TORCH,
            is_endless=self._order == "latest",
            drop_last=loader.drop_last,
        )

    def _join(
        self, loader: Any, recipe: Recipe, badge: Badge, sharing: Sharing | None, pipeline: Any
    ) -> Feed | None:
        if sharing:
            tables = self._tables

            def is_unchanged() -> bool:
                return bool(_pipeline(recipe, tables).digest == pipeline.digest)

            try:
                resumed = self.history if self._is_resumed else None
                feed = Feed(recipe, badge, _crew(loader, sharing), sharing, is_unchanged, resumed)
                self.history, self._is_resumed = feed.history, False
                return feed
            except InvalidArgument as error:
                if sharing.endpoint:
                    raise
                self._refuse(loader, str(error))
        if not loader.num_workers:
            return None
        alone = recipe_of(loader, self._order, False)
        return Feed(alone, badge, _crew(loader, None), None, lambda: True)

    def _sharing(
        self, loader: Any, recipe: Recipe, badge: Badge, pipeline: Fingerprint
    ) -> Sharing | None:
        if self._verdict is None or self._verdict[0] != pipeline.digest:
            self._first_digest = self._first_digest or pipeline.digest
            verdict = self._judge(loader, recipe, badge, pipeline)
            if isinstance(verdict, str):
                self._refuse(loader, verdict)
            self._verdict = pipeline.digest, None if isinstance(verdict, str) else verdict
        return self._verdict[1]

    def _judge(
        self, loader: Any, recipe: Recipe, badge: Badge, pipeline: Fingerprint
    ) -> Sharing | str:
        """The feed to join, or why there is none."""
        is_stream, vouched = arguments.is_stream(loader.dataset), loader.fingerprint
        if is_stream and self._order != "latest":
            return "an iterable dataset is shared only under order='latest'"
        if pipeline.opaque and not vouched:
            return pipeline.opaque + _VOUCH

        # What is vouched for is the dataset as it first was.
        is_as_vouched = vouched and pipeline.digest == self._first_digest
        parts: dict[str, object] = {"fingerprint=": vouched}
        if self._order == "fixed":
            parts["__getitems__"] = recipe.fetches_batches
        if self._order == "any":
            sampler = sampling.batching(loader)[0]
            parts["length"] = len(getattr(sampler, "data_source", loader.dataset))
        proof = None
        if not is_stream and (recipe.fetches_batches or not vouched):
            if multiprocessing.current_process().daemon:
                return "a daemonic process cannot start the probe" + _VOUCH
            prober = dataclasses.replace(badge, num_workers=1, seed=0)
            found = probe(_context(loader), recipe, prober, _probe_keys(loader), loader.timeout)
            if not found.has_rows:
                return "dataset.__getitems__ does not return a list of samples"
            if found.varying and not vouched:
                why = f"{found.varying} differs between two tries with the same seed"
                return why + _VOUCH
            parts["samples"] = None if vouched else found.digest
            proof = None if vouched else Proof(_probe_keys(loader), found.digest)
        key = _digest([parts, None if is_as_vouched else pipeline.digest])
        parts |= {} if is_as_vouched else pipeline.outline
        named = [(name, _digest(part)[:4].hex()) for name, part in parts.items()]
        window, endpoint = arguments.window_bytes(loader.window), arguments.endpoint(loader)
        length = _length(loader)
        return Sharing(loader.share, self._order, key, window, named, length, endpoint, proof)

    def _refuse(self, loader: Any, why: str) -> None:
        if why not in self._warned:
            self._warned.add(why)
            warn(f"share={loader.share!r} has no effect, and this loader works alone: {why}")


def _digest(plain: object) -> bytes:
    return hashlib.blake2b(repr(plain).encode(), digest_size=16).digest()


def _context(loader: Any) -> Any:
    return loader.multiprocessing_context or multiprocessing


def _crew(loader: Any, sharing: Sharing | None) -> Crew:
    if loader.executor == "ray":
        from potluck._ray.crew import Actors

        return Actors(sharing.proof if sharing else None)
    return Processes(_context(loader))


def _length(loader: Any) -> int | None:
    try:
        return len(loader.dataset)
    except (TypeError, NotImplementedError):
        return None


def _probe_keys(loader: Any) -> list[int]:
    length = _length(loader)
    return sorted({0, length // 2, length - 1}) if length else []
