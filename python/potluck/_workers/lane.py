"""A worker's side of its lane: the batches that it makes one after another, as in torch.

Nothing is seeded between two of them. The worker reports the states of its generators with each
batch that has drawn from one, so that a successor or a resumed job can go on from there.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from potluck._fingerprint import StateWatch
from potluck._objects.search import search
from potluck._objects.trace import Trace
from potluck._random.draws import OpenCvWatch
from potluck._random.generators import Generator, Generators, Place
from potluck._samples.codec import DATA_ONLY
from potluck._workers.recipe import Recipe

# Every worker makes a watch as it starts, so that is kept small.
_MAX_WATCH_COST = 2048


class LaneState(NamedTuple):
    """Stored states hold the first two fields, so their form must stay."""

    generators: dict[str, bytes]
    """The pickled state of each generator that was drawn from, by its kind and its number."""
    has_late_generators: bool = False
    """Whether the dataset made a generator in its first batch. A worker that takes over must then
    read a sample before it can restore the states."""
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


def packed_state(generator: Generator) -> bytes:
    """Equal states give equal bytes. There are none if the state cannot be read or stored."""
    try:
        return DATA_ONLY.dumps(generator.get_state(), canonical=True)
    except Exception:
        # It may be a subclass of the user's, or belong to a device that a worker cannot reach.
        return b""


def state_digest(held: list[Any]) -> bytes:
    """Equal in two processes if their generators will give the same numbers."""
    return hashlib.blake2b(b"".join(map(packed_state, Generators(held).values()))).digest()


def storable(held: list[Any]) -> Generators:
    """The global generators, and the held ones whose state can be read."""
    found = Generators(held).items()
    return Generators(it.source for (group, _), it in found if group == "held" and packed_state(it))


class Lane:
    def __init__(self, recipe: Recipe, held: list[Any]) -> None:
        self._roots = recipe.dataset, recipe.collate_fn
        # Holding the first ones keeps their ids from being given to others.
        self._generators = self._first_generators = storable(held)
        self._starts = {id(it.source): packed_state(it) for it in self._generators.values()}
        self._signatures = self._generators.signatures()
        self._state = LaneState({})
        self._reported: LaneState | None = self._state
        self._batches = 0
        self._opencv = OpenCvWatch()
        self._opencv.start()
        self._watch: StateWatch | None = None

    @property
    def held(self) -> list[Any]:
        return self._generators.held

    def _name(self, place: Place) -> str:
        return f"{place[0]} {type(self._generators[place].source).__name__} {place[1]}"

    def restore(self, packed: bytes, warm_up: Callable[[], object] = lambda: None) -> None:
        """Go on from a state. `warm_up` reads a sample, so that the dataset sets itself up."""
        state = LaneState.unpack(packed)
        if state.has_late_generators and not self._batches:
            warm_up()
            self._find_late_generators(search(*self._roots))
        for place, generator in self._generators.items():
            start = self._starts.get(id(generator.source))
            if stored := state.generators.get(self._name(place)) or start:
                generator.set_state(DATA_ONLY.loads(stored))
        self._signatures = self._generators.signatures()
        self._state = self._state._replace(
            generators=state.generators, has_late_generators=state.has_late_generators
        )
        # The hub must hear of this state, even if the batch draws nothing.
        self._reported = None

    @staticmethod
    def can_restore(packed: bytes) -> bool:
        return not LaneState.unpack(packed).is_partial

    def look_for_new_generators(self) -> None:
        """A stream may make its generators anew in each iteration."""
        if self._batches:
            self._find_late_generators(search(*self._roots))

    def _find_late_generators(self, trace: Trace) -> None:
        found = storable(trace.generators)
        if list(map(id, found.held)) != list(map(id, self.held)):
            self._generators, self._signatures = found, {}
            self._state = self._state._replace(has_late_generators=True)

    def after_batch(self) -> bytes:
        """The packed state, or nothing if it is what it was."""
        self._batches += 1
        if self._batches == 1:
            # By now the dataset has opened its files and made its generators.
            self._find_late_generators(trace := search(*self._roots))
            # Without a watch, the trainer just does not prefetch more than torch would.
            with contextlib.suppress(Exception):
                self._watch = StateWatch(trace, _MAX_WATCH_COST)
        if moved := self._generators.moved_since(self._signatures):
            self._note_draws(moved)
        self._opencv.is_seeded = False
        if self._opencv.has_drawn and not self._state.is_partial:
            self._state = self._state._replace(is_partial=True)
        if self._watch and self._batches > 1 and self._batches.bit_count() == 1:
            self._look_at_dataset(self._watch)
        if self._state is self._reported:
            return b""
        self._reported = self._state
        return self._state.pack()

    def _note_draws(self, moved: list[Place]) -> None:
        states, starts = dict(self._state.generators), self._state.held_starts
        for place in moved:
            name, generator = self._name(place), self._generators[place]
            state, start = packed_state(generator), self._starts.get(id(generator.source))
            self._signatures[place] = generator.signature()
            if name.startswith("held") and name not in states and start not in (None, state):
                starts += (hashlib.blake2b(name.encode() + start, digest_size=8).digest(),)
            states[name] = state
        self._state = self._state._replace(generators=states, held_starts=starts)

    def _look_at_dataset(self, watch: StateWatch) -> None:
        self._state = self._state._replace(
            has_history=self._state.has_history or watch.has_changed(),
            reads_shared_memory=watch.has_shared_memory,
        )
