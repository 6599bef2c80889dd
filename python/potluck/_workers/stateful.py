"""torchdata's protocol for datasets, samplers and iterators with a `state_dict` of their own.

A *state* here holds the `state_dict` of an iterable and that of its iterator. Checkpoints hold such
states, so their form must stay. They are pickled as plain data, so loading one runs no code.
"""

import collections
import itertools
import logging
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple, SupportsIndex

from potluck._samples.codec import DATA_ONLY
from potluck._support.loaded import is_instance
from potluck._support.log import say
from potluck.errors import InvalidArgument


class StreamPosition(NamedTuple):
    """Where an iterable is. To get there, load `state`, and then iterate to the end so many times.

    No state is taken at the end of an iteration, because one dataset means "nothing is left" by it
    and another "begin again". Running to the end from an earlier state is right for both.
    """

    state: bytes | None = None
    completed_iterations: int = 0


class StreamState(NamedTuple):
    """What a worker tells its trainer with a batch of a finite stream."""

    state: bytes | None = None
    """None if the stream has no state, or has ended within the batch."""
    is_stateful: bool = False
    is_collated: bool = False
    why_alone: str | None = None
    """Set once the worker has found that its stream cannot be shared."""
    config_reads: tuple[str, ...] = ()
    """What the stream has read of a config, although the fingerprint left it out."""

    def pack(self) -> bytes:
        return pickle.dumps(tuple(self), protocol=5) if any(self) else b""

    @staticmethod
    def unpack(packed: bytes) -> "StreamState":
        return StreamState(*DATA_ONLY.loads(packed)) if packed else StreamState()


def is_stateful(value: object) -> bool:
    # The state of a torch module is its weights, which are the trainer's to store.
    is_module = is_instance(value, "torch.nn", "Module")
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods)) and not is_module


class Tracker:
    """Wraps an iterable. It starts iterators from a state, and takes the newest one's state."""

    def __init__(self, source: Any, start: bytes | None = None) -> None:
        self._source, self._start = source, start
        self._iterator: Any = None
        self._can_store = True
        self.has_ended = False

    @classmethod
    def at(cls, source: Any, position: StreamPosition) -> "Tracker":
        state = position.state
        for _ in range(position.completed_iterations):
            collections.deque(cls(source, state), maxlen=0)
            state = None
        return cls(source, state)

    @property
    def is_stateful(self) -> bool:
        return self._can_store and (is_stateful(self._source) or is_stateful(self._iterator))

    def restore(self) -> dict[str, Any]:
        """Load the starting state into the iterable. The iterator's part is in the result."""
        states: dict[str, Any] = DATA_ONLY.loads(self._start) if self._start else {}
        streams = _hugging_face_streams(self._source)
        for stream in streams:
            if isinstance(stream._starting_state_dict, _ForOnePass):
                stream._starting_state_dict = None
        if "iterable" in states:
            _load(self._source, states["iterable"])
            for stream in filter(lambda it: it._starting_state_dict, streams):
                stream._starting_state_dict = _ForOnePass(_padded(stream._starting_state_dict))
        return states

    def __iter__(self) -> Iterator[Any]:
        states = self.restore()
        self._iterator, self.has_ended = iter(self._source), False
        if "iterator" in states:
            _load(self._iterator, states["iterator"])
        # Nothing may call `iter()` on it again: an iterable that is its own iterator would restart.
        return itertools.chain(map(next, itertools.repeat(self._iterator)), self._note_end())

    def _note_end(self) -> Iterator[Any]:
        self.has_ended = True
        yield from ()

    def snapshot(self) -> bytes | None:
        """The present state, or None if there is none or the iteration has ended."""
        if self.has_ended or not self.is_stateful:
            return None
        owners = {"iterable": self._source, "iterator": self._iterator}
        states = {name: owner.state_dict() for name, owner in owners.items() if is_stateful(owner)}
        try:
            return DATA_ONLY.dumps(states)
        except InvalidArgument:
            self._can_store = False
            say(
                f"the state_dict of {type(self._source).__name__} holds more than numbers, text, "
                "arrays, tensors and containers, so a resumed pass reads from its start instead",
                logging.WARNING,
            )
            return None


def idle_position(source: object) -> StreamPosition:
    """The position of an iterable or a map-style dataset that is not being iterated."""
    try:
        return StreamPosition(Tracker(source).snapshot())
    except (AttributeError, KeyError, TypeError):
        if not hasattr(source, "__iter__"):
            raise
        # An iterable may make its state in `__iter__`, and this copy has never been iterated.
        return StreamPosition()


class _ForOnePass(dict[str, Any]):
    """A state that Potluck has loaded into a Hugging Face stream.

    Such a stream begins every iteration at its loaded state until its epoch changes. So Potluck
    takes the state away before the next iteration, unless it was the script that loaded it.
    """


class _PaddedList(list[Any]):
    """Gives None past its end.

    A worker's state of a shuffled Hugging Face stream lists only that worker's shards. The library
    first loads it into a reader of all the shards, which it never uses, and would fail there.
    """

    def __getitem__(self, index: Any) -> Any:
        is_missing = isinstance(index, int) and index >= len(self)
        return None if is_missing else super().__getitem__(index)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A copy is a plain list, since it may end up in a later state."""
        return list, (list(self),)


def _padded(state: Any) -> Any:
    if type(state) is list:
        return _PaddedList(map(_padded, state))
    return {key: _padded(it) for key, it in state.items()} if type(state) is dict else state


def _hugging_face_streams(source: object) -> list[Any]:
    """The source, or the streams that it wraps."""
    candidates = [source, *getattr(source, "__dict__", {}).values()]
    return [it for it in candidates if is_instance(it, "datasets", "IterableDataset")]


def _load(owner: Any, state: Any) -> None:
    if not is_stateful(owner):
        raise InvalidArgument(
            f"the loaded state has a state for the {type(owner).__name__}, which has no "
            "load_state_dict"
        )
    owner.load_state_dict(state)
