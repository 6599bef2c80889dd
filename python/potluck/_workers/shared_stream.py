"""A worker's side of a finite stream that jobs share. potluck-hub has the hub's.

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
from potluck._support.messages import Cause, Notes, StepReport, StreamStep, TaskError
from potluck._workers.failure import Failure
from potluck._workers.lane import Lane
from potluck._workers.link import Link, Written, write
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
class _Result:
    """What a step has come to."""

    answer: Literal["block", "offer"] | None = None
    block: Encoded | Written | None = None
    failure: Cause | None = None
    mark: Mark | None = None
    state: StreamState = StreamState()  # noqa: RUF009 - A named tuple cannot change.
    lane_state: bytes = b""


@dataclass
class _Iteration:
    """One pass over the dataset."""

    number: int
    own: OwnStream
    taken: TakenRows
    name: LaneName
    batch_rows: int
    start_bytes: int = 0
    asked_rows: int = 0
    """Where the furthest batch that was answered ends."""
    uncollated: tuple[list[Any], StreamState] | None = None
    """A batch whose rows were written for other jobs in the last step."""
    is_broken: bool = False
    ends_as_supplier: bool = False
    """Whether the dataset is already as the supplier's was when the stream had ended."""


class SharedStream:
    def __init__(
        self,
        recipe: Recipe,
        config: WorkerConfig,
        link: Link,
        lane: Lane,
        config_watch: ConfigWatch,
    ) -> None:
        self._recipe, self._config, self._link, self._lane = recipe, config, link, lane
        self._config_watch = config_watch
        self._collator = Collator(recipe, lane)
        self._start = recipe.positions[config.number] if recipe.positions else StreamPosition()
        self._iteration: _Iteration | None = None
        self._why_alone = self._collator.objection
        """Once this is set, the worker neither gives nor takes rows."""
        self._answers: dict[tuple[int, int], _Result] = {}
        """The batches that the trainer may not have yet, by their iteration and first row. The
        stream has gone past them, so if the hub is lost they cannot be made again."""
        self._lane_state = b""
        self._doing, self._rows_read = "", 0

    def do(self, step: StreamStep) -> tuple[Cause | None, Notes]:
        batch, received = (step.iteration, step.first), (step.iteration, step.received)
        self._answers = {key: it for key, it in self._answers.items() if key >= received}
        self._rows_read = 0
        try:
            result = self._answers.get(batch) or self._work(step)
            self._doing = "sending a batch"
            result.block = result.block and write(self._link, result.block)
        except Exception as error:
            failure = TaskError(Failure.of(error, self._doing).pack())
            result = _Result("block", failure=failure, lane_state=self._note_lane())
        if result.answer == "block":
            self._answers[batch] = result
        if result.answer and (current := self._iteration):
            current.asked_rows = max(current.asked_rows, step.first + step.rows)
        reads = tuple(sorted(self._config_watch.reads))
        state = result.state._replace(why_alone=self._why_alone, config_reads=reads)
        report = self._report(step, result)
        return result.failure, Notes(result.lane_state, stream_state=state.pack(), step=report)

    def _report(self, step: StreamStep, result: _Result) -> StepReport:
        current, collator, mark = self._iteration, self._collator, result.mark
        if current and current.number != step.iteration:
            # It is still settling the last pass, which says nothing about this one.
            current = None
        is_shared = not (self._why_alone or collator.is_suspect)
        return StepReport(
            name=current.name.parts if current and is_shared else None,
            may_take=bool(current and current.taken.rows_to_verify and collator.is_cleared),
            # The next pass of a persistent worker goes on from wherever this one is abandoned.
            may_run_ahead=not self._config.is_persistent,
            position=current.own.place.row if current else 0,
            rows_read=self._rows_read,
            mark=mark and (mark.is_last, mark.pack()),
            answer=result.answer,
        )

    def _work(self, step: StreamStep) -> _Result:
        current = self._iteration
        is_over = current and (current.number != step.iteration or not step.rows)
        if current and is_over and not self._settle(current):
            return _Result()
        if not step.rows:
            return _Result("block", lane_state=self._note_lane())
        if not current or current.number != step.iteration:
            current = self._iteration = self._begin(step, current)
        if current.uncollated:
            (samples, state), current.uncollated = current.uncollated, None
            return self._collate_own(samples, state)
        if step.offer:
            return self._take(current, step)
        last = current.taken.last
        if current.is_broken or current.own.has_ended or (last and step.first >= last.end):
            return _Result("block")
        if current.taken.is_behind(step.first):
            self._catch_up(current, step.first)
            return _Result()
        return self._read(current, step.rows)

    def _begin(self, step: StreamStep, earlier: _Iteration | None) -> _Iteration:
        if step.lane_start:
            self._doing = "restoring a worker's generators"
            self._lane.restore(step.lane_start)
        self._doing, dataset = "iterating over the dataset", self._recipe.dataset
        # Only a worker's first iteration begins at the position of a loaded state.
        start, self._start, trace = self._start, StreamPosition(), search(dataset)
        history = earlier and (earlier.name.parts, earlier.own.place.row, self._fingerprint()[0])
        name = LaneName(self._config, trace.generators, start, history)
        own = OwnStream(dataset, trace, start, name, self._config_watch)
        return _Iteration(step.iteration, own, TakenRows(own, self._lane), name, step.rows)

    def _fingerprint(self) -> tuple[bytes, bool]:
        """The dataset's digest, and whether that covers all that iterating may have changed. It
        leaves out how far an open file has been read."""
        trace, reads = Trace(), self._recipe.config_reads
        found = fingerprint(self._recipe.dataset, config_reads=reads, trace=trace)
        return found.digest, not found.opaque and all(file.is_mapped for file in trace.files)

    def _note_lane(self) -> bytes:
        self._lane_state = self._lane.after_batch() or self._lane_state
        return self._lane_state

    def _go_alone(self, why: str) -> None:
        self._why_alone = self._why_alone or why

    def _read(self, current: _Iteration, count: int) -> _Result:
        self._doing, recipe, own = "iterating over the dataset", self._recipe, current.own
        before = own.place
        try:
            samples, states = own.read(count, takes_states=not self._why_alone)
            state = StreamState(own.state(), own.is_stateful)
        except Exception:
            # The samples that were read for this batch are lost, so the rows have no numbers now.
            self._go_alone("its stream has raised an exception")
            raise
        self._rows_read += len(samples)
        if not before.row or own.has_ended:
            self._lane.look_for_new_generators()
        lane_state = self._note_lane()
        encoded, digests = self._prepare_for_others(current, samples)
        mark = None
        if encoded:
            states[-1:] = [state.state or states[-1]] if states else []
            is_kept = own.has_ended and self._config.is_persistent
            mark = Mark(
                before.row,
                [before.digest, *digests],
                states if state.is_stateful else None,
                lane_state,
                encoded.is_permuted,
                own.has_ended,
                self._fingerprint()[0] if is_kept else b"",
            )
        if not samples or (recipe.drop_last and len(samples) < count):
            # A job without `drop_last` needs those rows, so they get a step of their own.
            current.uncollated = ([], state) if samples and mark else None
            answer: Literal["block"] | None = None if current.uncollated else "block"
            return _Result(answer, encoded, None, mark, state, lane_state)
        if not encoded:
            return self._collate_own(samples, state)
        if recipe.collate_fn or encoded.is_permuted:
            current.uncollated = samples, state
            return _Result(None, encoded, mark=mark)
        return _Result("block", encoded, None, mark, state, lane_state)

    def _prepare_for_others(
        self, current: _Iteration, samples: list[Any]
    ) -> tuple[Encoded | None, list[bytes]]:
        """The rows and their running digests, unless the lane is not shared."""
        own, watch = current.own, self._config_watch
        if self._why_alone:
            return None, own.add(samples, is_digested=False)
        try:
            digests = own.add(samples)
            # A sample may hold the config, and pickling it then reads every entry.
            with watch:
                encoded = ANY_OBJECT.encode(samples, keeps_layout=True)
        except Exception as error:
            self._go_alone(f"its samples cannot be sent to another process: {error}")
            return None, []
        if watch.reads:
            names = printable(", ".join(sorted(watch.reads)))
            self._go_alone(
                f"the stream has read a setting that did not count ({names}). The next workers "
                "that this loader starts will count it"
            )
        if why := current.name.why_unrepeatable:
            self._go_alone(why)
        self._count_start(current, encoded)
        return None if self._why_alone else encoded, digests

    def _count_start(self, current: _Iteration, encoded: Encoded) -> None:
        current.start_bytes += encoded.size
        rows = START_ROWS if self._recipe.batched else _START_ROWS_UNBATCHED
        if current.own.place.row >= rows or current.start_bytes >= _START_BYTES:
            taken = current.taken
            taken.rows_to_verify = taken.rows_to_verify or min(current.own.place.row, rows)

    def _collate_own(self, samples: list[Any], state: StreamState) -> _Result:
        result = self._collate(samples, state)
        result.lane_state = self._note_lane()
        return result

    def _collate(self, samples: list[Any], state: StreamState) -> _Result:
        if not samples:
            return _Result("block", state=state)
        self._doing = "collate_fn" if self._recipe.collate_fn else "collating a batch"
        try:
            batch = self._collator.collate(samples, is_watched=not self._why_alone)
            self._doing = "sending the result of collate_fn"
            block = ANY_OBJECT.encode([batch], keeps_layout=True)
            result = _Result("block", block, state=state._replace(is_collated=True))
        except Exception as error:
            result = _Result("block", failure=TaskError(Failure.of(error, self._doing).pack()))
        if self._collator.objection:
            self._go_alone(self._collator.objection)
        return result

    def _take(self, current: _Iteration, step: StreamStep) -> _Result:
        """Accept the offered rows, or else leave the batch for a later step to read."""
        marks, end = list(map(Mark.unpack, step.offer)), step.first + step.rows
        last = marks[-1]
        state = StreamState(last.state(end), last.states is not None)
        if not current.taken.follow_on(marks, step.first):
            self._go_alone(
                "the stream does not repeat: another job has other samples, with the same dataset "
                "and the same seeds. Does it use the clock, or a generator without a seed? "
                + SEED_IT
            )
            return _Result()
        if state.is_stateful and not state.state and end <= last.end:
            self._go_alone(
                "the stream's state_dict has grown too large to be taken after every sample, so it "
                "shares only with jobs that have the same batch_size"
            )
            return _Result()
        if last.end <= step.first or (self._recipe.drop_last and last.end < end):
            result = _Result("block", state=state)
        elif self._recipe.collate_fn or any(mark.is_permuted for mark in marks):
            result = self._collate_taken(state)
        else:
            result = _Result("offer", state=state)
        if result.answer:
            result.lane_state = last.lane_state
            self._note_taken(current, marks, step)
        return result

    def _collate_taken(self, state: StreamState) -> _Result:
        try:
            if not (pieces := self._link.gather()):
                return _Result()
            samples = ANY_OBJECT.samples_of(pieces)
        except Exception as error:
            self._go_alone(f"another job's samples cannot be read here: {error}")
            return _Result()
        result = self._collate(samples, state)
        if not self._collator.has_moved_generators:
            return result
        # It has drawn the numbers of an earlier batch, so it runs again after catching up.
        self._lane.restore(self._lane_state)
        if self._collator.has_changed_itself():
            raise InvalidArgument(
                "collate_fn has begun to draw random numbers and to change itself, after this "
                "worker had taken samples from another job. Such a loader cannot have share="
            )
        return _Result()

    def _note_taken(self, current: _Iteration, marks: list[Mark], step: StreamStep) -> None:
        had_ended = current.taken.last
        current.taken.add(marks, step.first + step.rows, step.received)
        if (last := current.taken.last) and last.dataset and not had_ended:
            # Later the script may have changed the dataset for its next epoch.
            current.ends_as_supplier = self._fingerprint() == (last.dataset, True)

    def _catch_up(self, current: _Iteration, row: int) -> None:
        self._doing = "catching up with the samples that another job had supplied"
        try:
            self._rows_read += current.taken.catch_up(row, current.batch_rows)
        except Exception:
            self._go_alone("its stream has raised an exception")
            current.is_broken = True
            raise
        if not current.taken.is_behind(row):
            self._lane.look_for_new_generators()
            self._note_lane()

    def _settle(self, current: _Iteration) -> bool:
        """Leave a persistent worker as torch's would be after the batches that were asked for.
        Returns False if that takes another step."""
        own, last = current.own, current.taken.last
        if current.is_broken or own.has_ended:
            return True
        if last and current.ends_as_supplier and self._lane.can_restore(last.lane_state):
            own.close()
            own.place = last.place(last.end)
            self._lane.look_for_new_generators()
            self._lane.restore(last.lane_state)
        elif current.taken.is_behind(current.asked_rows):
            self._catch_up(current, current.asked_rows)
            return False
        elif last:
            # The code after the stream's last `yield` runs only when another sample is asked for.
            own.read(1)
        return True
