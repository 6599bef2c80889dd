"""One pass of one worker over a finite stream that jobs share.

The hub offers the worker a batch that another job has read, or tells it to read the batch itself.
Either way the trainer gets what torch's worker would have made, since the worker's own stream goes
through the same steps as there. It only does so later, or never.
"""

from dataclasses import dataclass
from typing import Any, Literal

from potluck._fingerprint import ConfigWatch, fingerprint
from potluck._objects.search import search
from potluck._objects.trace import Trace
from potluck._samples.codec import ANY_OBJECT
from potluck._samples.encode import Encoded
from potluck._support.log import printable
from potluck._support.messages import Cause, StreamStep, TaskError
from potluck._workers.failure import Failure
from potluck._workers.lane import Lane
from potluck._workers.link import Link, Written
from potluck._workers.own_stream import OwnStream
from potluck._workers.recipe import Recipe
from potluck._workers.setup import WorkerConfig
from potluck._workers.stateful import StreamPosition, StreamState
from potluck._workers.stream_collation import Collator
from potluck._workers.stream_names import SEED_IT, LaneName
from potluck._workers.taken_rows import Mark, TakenRows
from potluck.errors import InvalidArgument

# A worker reads the start of its lane itself, up to the first of these limits, and compares that.
# The rows of a loader without batching are usually whole batches already.
START_ROWS, _START_ROWS_UNBATCHED, _START_BYTES = 64, 16, 16 << 20


@dataclass
class StreamWorker:
    """What lasts from one pass to the next."""

    recipe: Recipe
    config: WorkerConfig
    link: Link
    lane: Lane
    config_watch: ConfigWatch
    collator: Collator
    why_alone: str | None
    """Once this is set, the worker neither gives nor takes rows."""
    lane_state: bytes = b""
    """The generators as the worker's own stream and `collate_fn` have left them."""
    doing: str = ""
    rows_read: int = 0
    """How many rows the present step has read from the worker's own stream."""

    def go_alone(self, why: str | None) -> None:
        self.why_alone = self.why_alone or why

    def note_lane(self) -> bytes:
        self.lane_state = self.lane.after_batch() or self.lane_state
        return self.lane_state


@dataclass
class Result:
    """What a step has come to. Without an `answer`, the batch needs another step."""

    answer: Literal["block", "offer"] | None = None
    block: Encoded | Written | None = None
    failure: Cause | None = None
    mark: Mark | None = None
    state: StreamState = StreamState()  # noqa: RUF009 - A named tuple cannot change.
    lane_state: bytes = b""


class Iteration:
    def __init__(
        self, worker: StreamWorker, step: StreamStep, start: StreamPosition, legacy: object
    ) -> None:
        worker.doing, dataset = "iterating over the dataset", worker.recipe.dataset
        trace = search(dataset)
        self.number, self._worker, self._batch_rows = step.iteration, worker, step.rows
        self.name = LaneName(worker.config, trace.generators, start, legacy)
        self._own = OwnStream(dataset, trace, start, self.name, worker.config_watch)
        self._taken = TakenRows(self._own, worker.lane)
        self.uncollated: tuple[list[Any], StreamState] | None = None
        """A batch whose rows were written for other jobs in the last step."""
        self._start_bytes = self._asked_rows = 0
        self._is_broken = False
        self._ends_as_supplier = False
        """Whether the dataset is already as the supplier's was when the stream had ended."""

    @property
    def position(self) -> int:
        return self._own.place.row

    @property
    def is_past_start(self) -> bool:
        return bool(self._taken.rows_to_verify)

    def work(self, step: StreamStep) -> Result:
        self._asked_rows = max(self._asked_rows, step.first + step.rows)
        if self.uncollated:
            (samples, state), self.uncollated = self.uncollated, None
            return self._collate_own(samples, state)
        if step.offer:
            return self._take(step)
        last = self._taken.last
        if self._is_broken or self._own.has_ended or (last and step.first >= last.end):
            return Result("block")
        if self._taken.is_behind(step.first):
            self._catch_up(step.first)
            return Result()
        return self._read(step.rows)

    def _read(self, count: int) -> Result:
        worker, recipe, own = self._worker, self._worker.recipe, self._own
        worker.doing, before = "iterating over the dataset", own.place
        samples, states = own.read(count, takes_states=not worker.why_alone)
        state = StreamState(own.state(), own.is_stateful)
        worker.rows_read += len(samples)
        if not before.row or own.has_ended:
            worker.lane.look_for_new_generators()
        result = Result(state=state, lane_state=worker.note_lane())
        encoded, digests = self._prepare_for_others(samples)
        if encoded:
            is_kept = own.has_ended and worker.config.is_persistent
            result.block, result.mark = (
                encoded,
                Mark(
                    first=before.row,
                    digests=[before.digest, *digests],
                    states=states if state.is_stateful else None,
                    lane_state=result.lane_state,
                    is_permuted=encoded.is_permuted,
                    is_last=own.has_ended,
                    dataset=self._fingerprint()[0] if is_kept else b"",
                ),
            )
        # Another job needs the rows that `drop_last` leaves out.
        kept = [] if recipe.drop_last and len(samples) < count else samples
        if not encoded:
            return self._collate_own(kept, state)
        if samples and (recipe.collate_fn or encoded.is_permuted or not kept):
            self.uncollated = kept, state
        else:
            result.answer = "block"
        return result

    def _prepare_for_others(self, samples: list[Any]) -> tuple[Encoded | None, list[bytes]]:
        """The rows and their running digests, unless the lane is not shared."""
        worker, watch = self._worker, self._worker.config_watch
        if worker.why_alone:
            return None, self._own.add(samples, is_digested=False)
        try:
            digests = self._own.add(samples)
            # A sample may hold the config, and pickling it then reads every entry.
            with watch:
                encoded = ANY_OBJECT.encode(samples, keeps_layout=True)
        except Exception as error:
            worker.go_alone(f"its samples cannot be sent to another process: {error}")
            return None, []
        if names := printable(", ".join(sorted(watch.reads))):
            worker.go_alone(
                f"the stream has read a setting that did not count ({names}). The next workers "
                "that this loader starts will count it"
            )
        worker.go_alone(self.name.why_unrepeatable)
        self._start_bytes += encoded.size
        rows = START_ROWS if worker.recipe.batched else _START_ROWS_UNBATCHED
        if not self.is_past_start and (self.position >= rows or self._start_bytes >= _START_BYTES):
            self._taken.rows_to_verify = min(self.position, rows)
        return None if worker.why_alone else encoded, digests

    def _collate_own(self, samples: list[Any], state: StreamState) -> Result:
        result = self._collate(samples, state)
        result.lane_state = self._worker.note_lane()
        return result

    def _collate(self, samples: list[Any], state: StreamState) -> Result:
        if not samples:
            return Result("block", state=state)
        worker = self._worker
        doing = "collate_fn" if worker.recipe.collate_fn else "collating a batch"
        try:
            batch = worker.collator.collate(samples, is_watched=not worker.why_alone)
            doing = "sending the result of collate_fn"
            block = ANY_OBJECT.encode([batch], keeps_layout=True)
            result = Result("block", block, state=state._replace(is_collated=True))
        except Exception as error:
            result = Result("block", failure=TaskError(Failure.of(error, doing).pack()))
        worker.go_alone(worker.collator.objection)
        return result

    def _take(self, step: StreamStep) -> Result:
        """Accept the offered rows, or else leave the batch for a later step to read."""
        recipe, end = self._worker.recipe, step.first + step.rows
        marks = list(map(Mark.unpack, step.offer))
        last = marks[-1]
        state = StreamState(last.state(end), last.states is not None)
        if not self._taken.follow_on(marks, step.first):
            return self._refuse(
                "the stream does not repeat: another job has other samples, with the same dataset "
                "and the same seeds. Does it use the clock, or a generator without a seed? "
                + SEED_IT
            )
        if state.is_stateful and not state.state and end <= last.end:
            return self._refuse(
                "the stream's state_dict has grown too large to be taken after every sample, so it "
                "shares only with jobs that have the same batch_size"
            )
        if last.end <= step.first or (recipe.drop_last and last.end < end):
            result = Result("block", state=state)
        elif recipe.collate_fn or any(mark.is_permuted for mark in marks):
            result = self._collate_taken(state)
        else:
            result = Result("offer", state=state)
        if result.answer:
            result.lane_state, had_ended = last.lane_state, self._taken.last
            self._taken.add(marks, end, step.received)
            if self._taken.last and last.dataset and not had_ended:
                # Later the script may have changed the dataset for its next epoch.
                self._ends_as_supplier = self._fingerprint() == (last.dataset, True)
        return result

    def _refuse(self, why: str) -> Result:
        self._worker.go_alone(why)
        return Result()

    def _collate_taken(self, state: StreamState) -> Result:
        worker = self._worker
        try:
            if not (pieces := worker.link.gather()):
                return Result()
            samples = ANY_OBJECT.samples_of(pieces)
        except Exception as error:
            return self._refuse(f"another job's samples cannot be read here: {error}")
        result = self._collate(samples, state)
        if not worker.collator.has_moved_generators:
            return result
        # It has drawn the numbers of an earlier batch, so it runs again after catching up.
        worker.doing = "collate_fn"
        worker.lane.restore(worker.lane_state)
        if worker.collator.has_changed_itself():
            raise InvalidArgument(
                "collate_fn has begun to draw random numbers and to change itself, after this "
                "worker had taken samples from another job. Such a loader cannot have share="
            )
        return Result()

    def _catch_up(self, row: int) -> None:
        worker = self._worker
        worker.doing = "catching up with the samples that another job had supplied"
        try:
            worker.rows_read += self._taken.catch_up(row, self._batch_rows)
        except Exception:
            self._is_broken = True
            raise
        if not self._taken.is_behind(row):
            worker.lane.look_for_new_generators()
            worker.note_lane()

    def settle(self) -> bool:
        """Leave a persistent worker as torch's would be after the batches that were asked for.
        Returns False if that takes another step."""
        own, last, lane = self._own, self._taken.last, self._worker.lane
        if self._is_broken or own.has_ended:
            return True
        if last and self._ends_as_supplier and lane.can_restore(last.lane_state):
            own.close()
            own.place = last.place(last.end)
            lane.look_for_new_generators()
            lane.restore(last.lane_state)
        elif self._taken.is_behind(self._asked_rows):
            self._catch_up(self._asked_rows)
            return False
        elif last:
            # The code after the stream's last `yield` runs only when another sample is asked for.
            own.read(1)
        return True

    def legacy(self) -> object:
        """Equal in two workers whose passes so far have left their datasets alike."""
        return self.name.parts, self.position, self._fingerprint()[0]

    def _fingerprint(self) -> tuple[bytes, bool]:
        """The dataset's digest, and whether that covers all that iterating may have changed. It
        leaves out how far an open file has been read."""
        recipe, trace = self._worker.recipe, Trace()
        found = fingerprint(recipe.dataset, config_reads=recipe.config_reads, trace=trace)
        return found.digest, not found.opaque and all(file.is_mapped for file in trace.files)
