"""A worker's part in the audit: it makes another trainer's rows again, and compares."""

from collections import deque
from typing import Any

from potluck._samples import monai
from potluck._samples.codec import ANY_OBJECT
from potluck._samples.compare import Difference, differences
from potluck._support import worker_info
from potluck._support.messages import Origin, Verdict
from potluck._workers.fetch import Fetcher
from potluck._workers.recipe import Recipe, describe

_TRIES = 3
# A row that differs is made this often, to see which of its fields are not reproducible. Under
# `fingerprint=` such fields are excused, so even one that has only two values must be found.
_REMAKES, _VOUCHED_REMAKES = 2, 16
# A shared model's floats may be off by this share of their largest, because its batches vary.
_MODEL_TOLERANCE = 0.01
# A score near zero has the rounding error of a large one, so the scale comes from several rows.
_SCALE_ROWS = 4


class Checker:
    def __init__(self, recipe: Recipe, fetcher: Fetcher) -> None:
        self._is_vouched, self._fetcher = recipe.is_vouched, fetcher
        self._excused: set[str] = set()
        self._recent: deque[Any] = deque(maxlen=_SCALE_ROWS)

    def check(self, origin: Origin, theirs: list[Any]) -> Verdict | None:
        ours = self._make(origin)
        if worker_info.has_called_model:
            self._recent.extend(ours)
        for row, (our_row, their_row) in enumerate(zip(ours, theirs, strict=True)):
            if not (found := self._counted(our_row, their_row)):
                continue
            varying = self._varying(origin, row)
            if self._is_vouched:
                self._excused |= {it.path for it in varying if not it.is_structural}
                found = self._counted(our_row, their_row)
                varying = [it for it in varying if it.is_structural]
            if found:
                key = origin.keys[row if origin.rows is None else origin.rows[row]]
                first = (varying or found)[0]
                return Verdict(f"{first.path} of {describe(key)} ({first.detail})", not varying)
        return None

    def _counted(self, ours: Any, theirs: Any) -> list[Difference]:
        found = [it for it in differences(ours, theirs) if not self._is_excused(it)]
        if not (found and worker_info.has_called_model):
            return found
        largest = {it.path: it.magnitude for it in found}
        for other in self._recent:
            for it in differences(other, ours):
                largest[it.path] = max(largest.get(it.path, 0), it.magnitude)
        return [it for it in found if it.gap > _MODEL_TOLERANCE * largest[it.path]]

    def _is_excused(self, found: Difference) -> bool:
        """The items of a list that varies are excused with it, since their number may vary too."""
        paths = found.path, found.path.rpartition("[")[0]
        return not found.is_structural and not self._excused.isdisjoint(paths)

    def _varying(self, origin: Origin, row: int) -> list[Difference]:
        if origin.rows is None:
            origin, row = Origin([origin.keys[row]], [origin.seeds[row]]), 0
        first = self._make(origin)[row]
        remakes = _VOUCHED_REMAKES if self._is_vouched else _REMAKES
        others = (self._make(origin)[row] for _ in range(remakes - 1))
        return [found for other in others for found in self._counted(first, other)]

    def _make(self, origin: Origin) -> list[Any]:
        """Copies of the rows, because a dataset may reuse its buffers. It may also fail once."""
        for _ in range(_TRIES):
            samples, errors = self._fetcher.fetch(origin, one_by_one=origin.rows is None)
            if not errors:
                monai.forget_transform_ids(samples)
                return [
                    ANY_OBJECT.copied(samples[row])
                    for row in origin.rows or range(len(origin.keys))
                ]
        raise next(iter(errors.values()))
