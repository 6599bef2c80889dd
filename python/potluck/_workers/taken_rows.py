"""What a worker knows of the rows that it has taken from other jobs, and how it catches up.

Its own stream stays behind while it takes rows. When it must read again, it brings that stream to
the same place, and the running digest shows whether it has arrived there.
"""

import collections
import pickle
import time
from typing import NamedTuple

from potluck._samples.codec import DATA_ONLY
from potluck._workers.lane import Lane
from potluck._workers.own_stream import OwnStream, Place
from potluck.errors import InvalidArgument

# Reading past stops after this long. By then another job may have made the rows, and the trainer's
# timeout needs to hear that the worker is not stuck.
_SLICE_SECONDS = 0.05


class Mark(NamedTuple):
    """Comes with a block of rows that a worker has read from its own stream."""

    first: int
    digests: list[bytes]
    """The running digest before each row, and after the last."""
    states: list[bytes | None] | None
    """For a stateful stream, its state after each row, where that was taken."""
    lane_state: bytes
    """The generators after the last row."""
    is_permuted: bool
    """Whether some arrays are not in C order, which stacking them as rows would get wrong."""
    is_last: bool
    dataset: bytes
    """If a persistent worker's stream has ended, the fingerprint of its dataset."""

    @property
    def end(self) -> int:
        return self.first + len(self.digests) - 1

    def place(self, row: int) -> Place:
        row = min(row, self.end)
        return Place(row, self.digests[row - self.first])

    def state(self, row: int) -> bytes | None:
        return self.states[row - self.first - 1] if self.states and row <= self.end else None

    def pack(self) -> bytes:
        return pickle.dumps(tuple(self), protocol=5)

    @staticmethod
    def unpack(packed: bytes) -> "Mark":
        return Mark(*DATA_ONLY.loads(packed))


class _Checkpoint(NamedTuple):
    place: Place
    state: bytes
    lane_state: bytes


class TakenRows:
    def __init__(self, own: OwnStream, lane: Lane) -> None:
        self._own, self._lane = own, lane
        self._places = collections.deque[Place]()
        """Where each of the latest batches that were taken ends."""
        self._checkpoints = collections.deque[_Checkpoint]()
        self._is_fresh = False
        """Whether the own stream was begun again for the present catching up."""
        self._is_trying_state = False
        """Whether the own stream has gone on from a loaded state, and has not arrived yet."""
        self.rows_to_verify = 0
        """A loaded state is trusted only if so many rows after it are the expected ones."""
        self.last: Mark | None = None
        """The stream's last block, once a batch has reached past it."""

    def place_before(self, row: int) -> Place:
        """Where the stream is when the batch that begins at this row is next."""
        taken = (place for place in reversed(self._places) if place.row <= row)
        return max(self._own.place, next(taken, self._own.place), key=lambda place: place.row)

    def follow_on(self, marks: list[Mark], first: int) -> bool:
        """Whether these blocks go on from the very rows that this lane has had."""
        place = self.place_before(first)
        for mark in marks:
            if mark.first > place.row or mark.place(place.row) != place:
                return False
            place = mark.place(mark.end)
        return True

    def add(self, marks: list[Mark], end: int, received: int) -> None:
        """Note a batch that ends at row `end`. No batch before `received` is asked for again."""
        if not self._places or self._places[-1].row < min(end, marks[-1].end):
            self._places.append(marks[-1].place(end))
        while len(self._places) > 1 and self._places[1].row <= received:
            self._places.popleft()
        if marks[-1].is_last and end > marks[-1].end:
            self.last = marks[-1]
        checkpoints = self._checkpoints
        for mark in marks:
            if mark.end <= end and (state := mark.state(mark.end)):
                checkpoints.append(_Checkpoint(mark.place(mark.end), state, mark.lane_state))
        while len(checkpoints) > 1 and checkpoints[1].place.row + self.rows_to_verify <= received:
            checkpoints.popleft()

    def catch_up(self, row: int, batch_rows: int) -> int:
        """Bring the own stream nearer to the batch that begins at `row`. Returns how many rows that
        has read."""
        own, target = self._own, self.place_before(row)
        try:
            if checkpoint := self._checkpoint_for(target):
                self._is_trying_state = True
                own.go_to(checkpoint.place, checkpoint.state)
                self._lane.restore(checkpoint.lane_state)
            count = self._read_past(target, batch_rows)
            if own.place != target and (own.has_ended or own.place.row == target.row):
                raise _changed(own.place, target)
        except Exception:
            if self._is_trying_state:
                # Under torch the state would never have been loaded, so the pass has no error.
                own.has_whole_state = False
            elif self._is_fresh:
                raise
            # The stream may have been left in the middle of a shard, whose server has hung up.
            self._begin_again()
            return 0
        if own.place == target:
            self._is_fresh = self._is_trying_state = False
        return count

    def _begin_again(self) -> None:
        self._own.go_back()
        self._is_fresh, self._is_trying_state = True, False

    def is_behind(self, row: int) -> bool:
        return self._own.place.row < self.place_before(row).row

    def _checkpoint_for(self, target: Place) -> _Checkpoint | None:
        # A state that saves fewer rows than it takes to verify it is not worth a try.
        margin = self.rows_to_verify
        rows = range(self._own.place.row + margin, target.row - margin + 1)
        fit = [it for it in self._checkpoints if it.place.row in rows]
        if not (fit and self._own.has_whole_state):
            return None
        return fit[-1] if Lane.can_restore(fit[-1].lane_state) else None

    def _read_past(self, target: Place, batch_rows: int) -> int:
        own, first = self._own, self._own.place.row
        deadline = time.monotonic() + _SLICE_SECONDS
        while own.place.row < target.row and not own.has_ended:
            # Whole batches are read, as they would have been, since that can decide their digests.
            count = min(batch_rows - own.place.row % batch_rows, target.row - own.place.row)
            own.add(own.read(count).samples)
            if time.monotonic() >= deadline:
                break
        return own.place.row - first


def _changed(place: Place, target: Place) -> InvalidArgument:
    how = "it now ends after" if place.row < target.row else "they differ in the first"
    return InvalidArgument(
        "the stream has changed during this pass. This worker had been taking its samples from "
        f"another job, and has now read the same part itself: {how} {place.row} samples. Keep a "
        "stream's data unchanged while jobs read it, and let it depend on no clock and on no "
        "generator without a seed"
    )
