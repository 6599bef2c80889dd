"""Collates the batches of a shared stream, and sees whether `collate_fn` affects the stream.

In torch's worker, `collate_fn` runs between two batches. If it draws a random number or changes the
dataset, the later samples depend on it and on the batch size, and no other job can supply them.
"""

from typing import Any

from potluck._fingerprint import fingerprint
from potluck._objects.search import held_generators
from potluck._random.draws import OpenCvWatch
from potluck._random.generators import Generators
from potluck._samples.output import OUTPUTS
from potluck._workers.lane import Lane
from potluck._workers.recipe import Recipe

_MOVE = "Move that step into the dataset, or into the training loop"
_DRAWS = f"its collate_fn draws random numbers, which changes those of the stream. {_MOVE}"
_CHANGES = (
    "its collate_fn changes the dataset or itself from batch to batch, or holds something that the "
    f"stream changes. {_MOVE}"
)


class Collator:
    def __init__(self, recipe: Recipe, lane: Lane) -> None:
        self._recipe, self._lane = recipe, lane
        self.objection: str | None = None
        self.has_moved_generators = False
        """Whether the last batch has drawn from a generator whose state can be restored."""
        self._suspicions = 0
        self.is_cleared = recipe.collate_fn is None
        """Whether a batch was collated that left the dataset and `collate_fn` as they were."""
        self._own_digest = fingerprint(recipe.collate_fn).digest
        self._opencv = OpenCvWatch()
        self._opencv.start()
        if len(held_generators(recipe.dataset)) < len(held_generators(*self._roots)):
            self.objection = f"its collate_fn holds a random generator. {_MOVE}"

    @property
    def _roots(self) -> tuple[Any, Any]:
        return self._recipe.dataset, self._recipe.collate_fn

    @property
    def is_suspect(self) -> bool:
        return bool(self._suspicions) and not self.is_cleared

    def has_changed_itself(self) -> bool:
        return fingerprint(self._recipe.collate_fn).digest != self._own_digest

    def collate(self, samples: list[Any], is_watched: bool) -> Any:
        recipe, output = self._recipe, OUTPUTS[self._recipe.output]
        self.has_moved_generators = False
        if not (is_watched and recipe.collate_fn):
            return recipe.batch_of(samples, output)
        before = None if self.is_cleared else fingerprint(self._roots).digest
        # A worker that takes rows does not iterate, so `collate_fn` would miss such a change.
        sees_stream = bool(before) and self.has_changed_itself()
        generators = Generators(self._lane.held)
        signatures = generators.signatures()
        self._opencv.has_drawn = self._opencv.is_seeded = False
        try:
            return recipe.collate(samples)
        finally:
            self.has_moved_generators = bool(generators.moved_since(signatures))
            if self.has_moved_generators or self._opencv.has_drawn or self._opencv.is_seeded:
                self.objection = _DRAWS
            elif before:
                self._judge(has_changed=sees_stream or before != fingerprint(self._roots).digest)

    def _judge(self, has_changed: bool) -> None:
        # Many functions set something up in their first call, so it takes two changes to object.
        self._suspicions += has_changed
        self.is_cleared = not has_changed
        self._own_digest = fingerprint(self._recipe.collate_fn).digest
        if self._suspicions > 1:
            self.objection = _CHANGES
