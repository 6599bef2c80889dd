"""Answers the steps of a finite stream that jobs share, pass after pass and hub after hub."""

from potluck._fingerprint import ConfigWatch
from potluck._support.messages import Cause, Notes, StepReport, StreamStep, TaskError
from potluck._workers.failure import Failure
from potluck._workers.lane import Lane
from potluck._workers.link import Link, write
from potluck._workers.recipe import Recipe
from potluck._workers.setup import WorkerConfig
from potluck._workers.stateful import StreamPosition
from potluck._workers.stream_collation import Collator
from potluck._workers.stream_iteration import Iteration, Result, StreamWorker


class SharedStream:
    def __init__(
        self, recipe: Recipe, config: WorkerConfig, link: Link, lane: Lane, watch: ConfigWatch
    ) -> None:
        collator = Collator(recipe, lane)
        self._worker = StreamWorker(recipe, config, link, lane, watch, collator, collator.objection)
        self._iteration: Iteration | None = None
        self._answers: dict[tuple[int, int], Result] = {}
        """The batches that the trainer may not have yet, by their iteration and first row. The
        stream has gone past them, so if the hub is lost they cannot be made again."""

    def do(self, step: StreamStep) -> tuple[Cause | None, Notes]:
        worker, batch = self._worker, (step.iteration, step.first)
        received = step.iteration, step.received
        self._answers = {key: it for key, it in self._answers.items() if key >= received}
        worker.rows_read = 0
        try:
            result = self._answers.get(batch) or self._work(step)
            worker.doing = "sending a batch"
            result.block = result.block and write(worker.link, result.block)
        except Exception as error:
            # The samples that were read for this batch are lost, so later rows have no numbers.
            worker.go_alone("its stream has raised an exception")
            if self._iteration:
                self._iteration.uncollated = None
            failure = TaskError(Failure.of(error, worker.doing).pack())
            result = Result("block", failure=failure, lane_state=worker.note_lane())
        if result.answer == "block":
            self._answers[batch] = result
        reads = tuple(sorted(worker.config_watch.reads))
        state = result.state._replace(why_alone=worker.why_alone, config_reads=reads)
        report = self._report(step, result)
        return result.failure, Notes(result.lane_state, stream_state=state.pack(), step=report)

    def _work(self, step: StreamStep) -> Result:
        current = self._iteration
        if current and current.number == step.iteration and step.rows:
            return current.work(step)
        if current and not current.settle():
            return Result()
        if not step.rows:
            return Result("block", lane_state=self._worker.note_lane())
        return self._begin(step, current).work(step)

    def _begin(self, step: StreamStep, earlier: Iteration | None) -> Iteration:
        worker, start = self._worker, StreamPosition()
        if step.lane_start:
            worker.doing = "restoring a worker's generators"
            worker.lane.restore(step.lane_start)
        if worker.recipe.positions and not earlier:
            start = worker.recipe.positions[worker.config.number]
        self._iteration = Iteration(worker, step, start, earlier and earlier.legacy())
        return self._iteration

    def _report(self, step: StreamStep, result: Result) -> StepReport:
        worker, current, mark = self._worker, self._iteration, result.mark
        if current and current.number != step.iteration:
            # It is still settling the last pass, which says nothing about this one.
            current = None
        is_shared = not (worker.why_alone or worker.collator.is_suspect)
        return StepReport(
            name=current.name.parts if current and is_shared else None,
            may_take=bool(current and current.is_past_start and worker.collator.is_cleared),
            # The next pass of a persistent worker goes on from wherever this one is abandoned.
            may_run_ahead=not worker.config.is_persistent,
            position=current.position if current else 0,
            rows_read=worker.rows_read,
            mark=mark and (mark.is_last, mark.pack()),
            answer=result.answer,
        )
