"""A worker's side of its lane: the batches that it makes one after another, as in torch.

Nothing is seeded between two of them. The worker reports the states of its generators with each
batch that has drawn from one, so that a successor or a resumed job can go on from there.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from typing import NamedTuple

from potluck._fingerprint import StateWatch, Trace, search
from potluck._random import generators
from potluck._random.draws import OpenCvDraws
from potluck._random.generators import Generator, packed_state
from potluck._samples.codec import DATA_ONLY
from potluck._workers.recipe import Recipe

# Every worker makes a watch as it starts, so that is kept small.
_MAX_WATCH_COST = 2048


class LaneState(NamedTuple):
    """Stored states hold the first two fields, so their form must stay."""

    generators: dict[str, bytes]
    """The pickled state of each generator that was drawn from, by its kind and its number."""
    has_late_generators: bool = False
    """Whether the dataset made a generator in its first batch, which a successor must let it do."""
    is_partial: bool = False
    """Whether the lane has drawn from OpenCV, whose state is missing here."""
    held_starts: tuple[bytes, ...] = ()
    """For each generator of the dataset's own that was drawn from, a digest of how it began."""
    has_history: bool | None = None
    """Whether making a batch changes the dataset or `collate_fn`. None until that is known."""
    reads_shared_memory: bool = False

    def pack(self) -> bytes:
        return pickle.dumps(tuple(self), protocol=5)

    @staticmethod
    def unpack(packed: bytes) -> "LaneState":
        return LaneState(*DATA_ONLY.loads(packed)) if packed else LaneState({})


def _storable(generators: list[Generator]) -> list[Generator]:
    return list(filter(packed_state, generators))


class Lane:
    def __init__(self, recipe: Recipe, held: list[Generator]) -> None:
        self._roots = recipe.dataset, recipe.collate_fn
        self._globals, self.held = generators.global_generators(), _storable(held)
        self._starts = {id(it.source): packed_state(it) for it in (*self._globals, *self.held)}
        self._earlier: list[Generator] = []
        self._named = self._name_generators()
        self._signatures = [generator.signature() for generator in self._named.values()]
        self._state = LaneState({})
        self._reported: LaneState | None = self._state
        self._batches = 0
        self._opencv = OpenCvDraws()
        self._opencv.start()
        self._watch: StateWatch | None = None

    def _name_generators(self) -> dict[str, Generator]:
        return {
            f"{group} {type(generator.source).__name__} {number}": generator
            for group, generators in (("global", self._globals), ("held", self.held))
            for number, generator in enumerate(generators)
        }

    def restore(self, packed: bytes, warm_up: Callable[[], object]) -> None:
        """Go on from a state. `warm_up` reads a sample, so that the dataset sets itself up."""
        state = LaneState.unpack(packed)
        if state.has_late_generators and not self._batches:
            warm_up()
            self._find_late_generators(search(*self._roots))
        for name, generator in self._named.items():
            if stored := state.generators.get(name) or self._starts.get(id(generator.source)):
                generator.set_state(DATA_ONLY.loads(stored))
        self._signatures = [generator.signature() for generator in self._named.values()]
        self._state = self._state._replace(
            generators=state.generators, has_late_generators=state.has_late_generators
        )
        # The hub must hear of this state, even if the batch draws nothing.
        self._reported = None

    def _find_late_generators(self, trace: Trace) -> None:
        found = _storable(generators.held(trace.generators))
        if [id(it.source) for it in found] == [id(it.source) for it in self.held]:
            return
        # Holding the earlier ones keeps their ids from being given to others.
        self._earlier, self.held = self.held, found
        self._named = self._name_generators()
        self._signatures = [None] * len(self._named)
        self._state = self._state._replace(has_late_generators=True)

    def after_batch(self) -> bytes:
        """The packed state, or nothing if it is what it was."""
        self._batches += 1
        if self._batches == 1:
            # By now the dataset has opened its files and made its generators.
            self._find_late_generators(trace := search(*self._roots))
            # An object that cannot be watched only keeps the trainer from prefetching more.
            with contextlib.suppress(Exception):
                self._watch = StateWatch(trace, _MAX_WATCH_COST)
        signatures = [generator.signature() for generator in self._named.values()]
        if signatures != self._signatures:
            self._note_draws(signatures)
        self._opencv.is_seeded = False
        if self._opencv.has_drawn and not self._state.is_partial:
            self._state = self._state._replace(is_partial=True)
        if self._watch and self._batches > 1 and self._batches.bit_count() == 1:
            self._look_at_dataset(self._watch)
        if self._state is self._reported:
            return b""
        self._reported = self._state
        return self._state.pack()

    def _note_draws(self, signatures: list[object]) -> None:
        states, starts = dict(self._state.generators), self._state.held_starts
        pairs = zip(self._named.items(), signatures, self._signatures, strict=True)
        for (name, generator), now, before in pairs:
            if now == before:
                continue
            state, start = packed_state(generator), self._starts.get(id(generator.source))
            if name.startswith("held") and name not in states and start not in (None, state):
                starts += (hashlib.blake2b(name.encode() + start, digest_size=8).digest(),)
            states[name] = state
        self._signatures = signatures
        self._state = self._state._replace(generators=states, held_starts=starts)

    def _look_at_dataset(self, watch: StateWatch) -> None:
        self._state = self._state._replace(
            has_history=self._state.has_history or watch.has_changed(),
            reads_shared_memory=watch.has_shared_memory,
        )
