"""A worker's own iteration over a stream that jobs share, with a running digest of its rows."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from potluck._fingerprint import ConfigWatch
from potluck._native import digest_bytes
from potluck._objects.classes import lineage
from potluck._objects.trace import Trace
from potluck._samples import monai
from potluck._samples.compare import quick_digests
from potluck._workers.stateful import StreamPosition, Tracker
from potluck._workers.stream_beginning import Beginning
from potluck._workers.stream_names import LaneName

_DIGEST_BYTES = 8
# Another job may end a batch at any row, and needs the state there for its checkpoints. But a state
# that is larger than this may hold a whole shuffle buffer, and is taken only once for each batch.
_SMALL_STATE_BYTES = 4096


class Rows(NamedTuple):
    samples: list[Any]
    states: list[bytes | None]
    """The stream's own state after each row, where that was taken."""


class Place(NamedTuple):
    """A point in an iteration."""

    row: int
    digest: bytes
    """It covers all the rows before that point."""


class OwnStream:
    def __init__(
        self,
        dataset: Any,
        trace: Trace,
        start: StreamPosition,
        name: LaneName,
        config_watch: ConfigWatch,
    ) -> None:
        """`trace` is what the dataset reaches."""
        self._dataset, self._start, self._name = dataset, start, name
        self._watching = config_watch
        self._beginning = Beginning(dataset, trace)
        self._takes_each_state = True
        # Hugging Face leaves the rows in a shuffle buffer out of the state.
        classes = (name for cls in set(map(type, trace.values)) for name in lineage(cls))
        self.has_whole_state = "datasets.BufferShuffledExamplesIterable" not in classes
        """False if loading a state is known to give other rows than reading on would."""
        self._tracker = Tracker(dataset)
        self._rest: Iterator[Any] | None = None
        self.place = Place(0, b"")

    @property
    def has_ended(self) -> bool:
        return self._tracker.has_ended

    @property
    def is_stateful(self) -> bool:
        return self._tracker.is_stateful

    def read(self, count: int, takes_states: bool = False) -> Rows:
        """The next samples. `add` must follow before anything else is read."""
        rows = Rows([], [])
        for sample in self._next(count):
            rows.samples.append(sample)
            if takes_states and self._tracker.is_stateful:
                state = self._tracker.snapshot() if self._takes_each_state else None
                self._takes_each_state &= len(state or b"") <= _SMALL_STATE_BYTES
                rows.states.append(state)
        if rows.states and not self._takes_each_state:
            rows.states[-1] = self._tracker.snapshot()
        return rows

    def _next(self, count: int) -> Iterator[Any]:
        if self._rest is None:
            with self._name.watching_first_row(), self._watching:
                self._tracker = Tracker.at(self._dataset, self._start)
                self._rest = iter(self._tracker)
                first = list(itertools.islice(self._rest, 1))
            yield from first
            count -= len(first)
        with self._watching:
            yield from itertools.islice(self._rest, count)

    def state(self) -> bytes | None:
        return self._tracker.snapshot()

    def add(self, samples: list[Any], is_digested: bool = True) -> list[bytes]:
        """Move the place past these samples, and return the running digest after each.

        They are digested only once their batch is whole, because a stream may change a sample
        that it has yielded, and the batch then holds the changed one.
        """
        self.place = self.place._replace(row=self.place.row + len(samples))
        if not is_digested:
            return []
        monai.forget_transform_ids(samples)
        digests = [self.place.digest]
        for digest in quick_digests(samples):
            digests.append(digest_bytes(digests[-1] + digest)[:_DIGEST_BYTES])
        if not self._name.parts:
            batch_rows = None if self._takes_each_state else len(samples)
            self._name.complete(digests[min(len(samples), 1)], batch_rows)
        self.place = self.place._replace(digest=digests[-1])
        return digests[1:]

    def close(self) -> None:
        self._tracker, self._rest = Tracker(self._dataset), iter(())

    def go_back(self) -> None:
        """Put the dataset and the generators as they were before the iteration."""
        self.close()
        self._beginning.restore()
        self._rest, self.place = None, Place(0, b"")

    def go_to(self, place: Place, state: bytes) -> None:
        """Go on from a state that another worker's copy of the stream had at that place."""
        self.go_back()
        self._tracker, self.place = Tracker(self._dataset, state), place
        with self._watching:
            self._rest = iter(self._tracker)
