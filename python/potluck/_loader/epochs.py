"""A loader's sequence of passes: how each begins, fresh or from a stored state."""

import copy
import itertools
import secrets
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np

from potluck._loader import base, sampling
from potluck._loader.arguments import is_stream
from potluck._loader.passes import (
    AnyPass,
    FixedPass,
    Pass,
    StreamPass,
    from_bitmap,
    is_among,
    to_bitmap,
    without,
)
from potluck._loader.sampling import Indices, mix, shuffled
from potluck._loader.state import pack, unpack
from potluck._log import warn

# Substitutes for a sampler without a length come from this many of its first batches.
_SPARE_BATCHES = 1024


class Epochs:
    def __init__(self, order: str) -> None:
        self.order = order
        self.number = 0
        """Of the next pass."""
        self.current: Pass | None = None
        self.resumed: dict[str, Any] | None = None
        """The progress of a stored state, which the next pass takes up."""
        self.base_seed: int | None = None
        self._sampler_epoch: int | None = None
        self._has_warned = False

    def set_epoch(self, number: int) -> None:
        if number != self.number:
            self.resumed = None
        self.number = number

    def begin(self, loader: Any) -> Pass:
        progress, sampler = self.resumed, sampling.batching(loader)[0]
        if isinstance(sampler, base.DistributedSampler):
            if progress and progress["sampler_epoch"] is not None:
                sampler.set_epoch(progress["sampler_epoch"])
            self._check_epoch_was_set(sampler)
        begun: Pass
        if is_stream(loader.dataset):
            begun = self._begin_stream(loader, progress)
        elif self.order == "any":
            begun = self._begin_any(loader, progress)
        else:
            begun = self._begin_fixed(loader, progress)
        self.current, self.resumed, self.number = begun, None, self.number + 1
        return begun

    def progress(self) -> dict[str, Any] | None:
        """How far the unfinished pass has come, or None between passes."""
        current = self.current
        if self.resumed or current is None or current.is_complete or self.order == "latest":
            return self.resumed
        progress = {"seed": current.seed, "sampler_epoch": self._sampler_epoch, **current.origin}
        if isinstance(current, StreamPass):
            progress["batches"] = max(current.delivered, current.replay)
        elif isinstance(current, AnyPass):
            progress["undelivered"] = pack(to_bitmap(current.undelivered()))
        elif isinstance(current, FixedPass):
            progress |= {
                "reach": current.reach,
                "gaps": sorted(current.gaps),
                "check": current.check,
            }
            if current.shard:
                progress["undelivered"] = pack(to_bitmap(without(current.shard(), current.log)))
        return progress

    def _check_epoch_was_set(self, sampler: Any) -> None:
        repeats = self.current and self.current.is_complete and sampler.epoch == self._sampler_epoch
        if repeats and sampler.shuffle and not self._has_warned:
            self._has_warned = True
            warn(
                f"the DistributedSampler is still at epoch {sampler.epoch}, so this rank reads "
                "the same shard again. Call set_epoch(epoch) before each pass"
            )
        self._sampler_epoch = sampler.epoch

    def _draw_seed(self, loader: Any) -> None:
        if self.base_seed is None or not loader.persistent_workers:
            self.base_seed = sampling.draw_base_seed(loader)

    def _seed(self, loader: Any) -> int:
        root = self.base_seed if loader.seed is None else loader.seed
        return mix(root or 0, self.number, sampling.shard(loader)[0])

    def _begin_stream(self, loader: Any, progress: dict[str, Any] | None) -> StreamPass:
        self._draw_seed(loader)
        seed = (self.base_seed or 0) if loader.seed is None else self._seed(loader)
        if progress:
            seed = progress["seed"]
        elif self.order == "latest":
            # Or trainers that seed torch alike would fill the feed with the same samples.
            seed = secrets.randbits(62)
        begun = StreamPass(self.number, seed, loader.num_workers or 1, loader.prefetch_factor or 2)
        begun.replay = progress["batches"] if progress else 0
        return begun

    def _begin_any(self, loader: Any, progress: dict[str, Any] | None) -> AnyPass:
        sampler, batch_size, drop_last = sampling.batching(loader)
        self._draw_seed(loader)
        seed, urgent = self._seed(loader), 0
        if progress:
            indices = shuffled(from_bitmap(unpack(progress["undelivered"])), seed)
        else:
            indices = sampling.uniform_indices(sampler)
        if drop_last:
            indices = indices[: len(indices) - len(indices) % batch_size]
        if isinstance(self.current, AnyPass) and not self.current.is_complete:
            overdue = is_among(indices, self.current.overdue())
            indices, urgent = np.concatenate([indices[overdue], indices[~overdue]]), overdue.sum()
        begun = AnyPass(self.number, seed, indices, int(urgent), batch_size)
        if loader.on_error == "skip":
            begun.spares = _listed(sampler) if progress else indices  # type: ignore[assignment]
        return begun

    def _begin_fixed(self, loader: Any, progress: dict[str, Any] | None) -> FixedPass:
        sampler, batch_size, drop_last = sampling.batching(loader)
        shard: Any = None
        if progress and "remainder" in progress:
            origin = {"remainder": progress["remainder"]}
            listed = from_bitmap(unpack(progress["remainder"]))
            if getattr(sampler, "shuffle", True):
                listed = shuffled(listed, progress["seed"])
            batches: Iterator[list[Any]] = base.in_batches(listed.tolist(), batch_size, drop_last)
            length: int | None = base.count_batches(len(listed), batch_size, drop_last)
            shard = listed.copy
        else:
            entries, origin = self._open_sampler(loader, progress)
            batches = (
                map(list, entries) if loader.batch_sampler is not None else ([e] for e in entries)
            )
            length = _length(loader)
            if type(sampler) is base.DistributedSampler:
                shard = _lister(copy.copy(sampler), (length or 0) * batch_size)

        spares: Any = ()
        if loader.on_error == "skip":
            head = list(itertools.islice(batches, length or _SPARE_BATCHES))
            batches, spares = itertools.chain(head, batches), [key for keys in head for key in keys]
        if progress:
            seed = progress["seed"]
        else:
            seed = None if loader.share and loader.seed is None else self._seed(loader)
        begun = FixedPass(self.number, seed, batches, length)
        begun.origin, begun.shard, begun.spares = origin, shard, spares
        if progress:
            begun.fast_forward(progress["reach"], progress["gaps"], progress["check"])
        return begun

    def _open_sampler(
        self, loader: Any, progress: dict[str, Any] | None
    ) -> tuple[Iterator[Any], dict[str, Any]]:
        before = sampling.random_states(loader)
        if progress:
            steps, stored = progress["steps"], progress["random"]
            sampling.set_random_states(loader, {name: unpack(s) for name, s in stored.items()})
            entries, self.base_seed = sampling.open_sampler(loader, steps, self.number)
            # The global generators are the trainer's, to restore or not.
            sampling.set_random_states(loader, {n: before[n] for n in stored if n != "own"})
            return entries, {"steps": steps, "random": stored}
        steps = sampling.opening_steps(loader, is_first=self.base_seed is None)
        entries, drawn = sampling.open_sampler(loader, steps, self.number)
        self.base_seed = self.base_seed if drawn is None else drawn
        after = sampling.random_states(loader)
        used = {name: pack(state) for name, state in before.items() if state != after[name]}
        return entries, {"steps": steps, "random": used}


def _length(loader: Any) -> int | None:
    sampler = sampling.index_sampler(loader)
    try:
        return len(sampler) if isinstance(sampler, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def _listed(sampler: Any) -> Indices:
    """A uniform sampler's indices, without a draw from the trainer's generator."""
    if isinstance(sampler, base.DistributedSampler):
        return np.fromiter(sampler, np.uint32)
    return np.arange(len(sampler.data_source), dtype=np.uint32)


def _lister(sampler: Any, count: int) -> Any:
    return lambda: _listed(sampler)[:count]
