"""Does the tasks that a hub gives out."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from potluck import _images
from potluck._fingerprint import ConfigWatch
from potluck._samples import monai, unwritten
from potluck._samples.codec import ANY_OBJECT, Codec
from potluck._samples.encode import Encoded
from potluck._support.messages import (
    Cause,
    Check,
    CheckFiles,
    Collate,
    Fetch,
    FileChanged,
    Notes,
    Origin,
    ReadEndless,
    ReadStream,
    RowErrors,
    StreamStep,
    Task,
    TaskError,
)
from potluck._workers.check import Checker
from potluck._workers.failure import Failure, UncountedRead
from potluck._workers.fetch import Errors, Fetcher
from potluck._workers.files import FileNotes, first_change
from potluck._workers.lane import Lane, state_digest
from potluck._workers.link import Link, write
from potluck._workers.recipe import Recipe, describe, describe_some
from potluck._workers.setup import WorkerConfig, set_up
from potluck._workers.shared_stream import SharedStream
from potluck._workers.stateful import StreamPosition, StreamState, Tracker
from potluck.errors import InvalidArgument

# An error in `__getitems__` names this many of the batch's keys.
_NAMED_KEYS = 64
_UNWATCHED = contextlib.nullcontext()


class Tasks:
    def __init__(self, recipe: Recipe, config: WorkerConfig, link: Link) -> None:
        self.link = link
        self._recipe = recipe
        self._files = FileNotes(recipe.dataset, recipe.kept_suffixes) if recipe.is_shared else None
        configs = recipe.partial_configs()
        watch = ConfigWatch(configs)
        self._config_watch = watch if configs else None
        """It keeps its findings, since the dataset may remember what it has read. So after one
        uncounted read, this worker serves no more rows."""
        # A `worker_init_fn` may read files too. For a stream, no probe has seen what else it reads.
        with (
            self._files.noting() if self._files else _UNWATCHED,
            watch if config.shares_stream else _UNWATCHED,
        ):
            self._seeder = set_up(recipe, config)
        self.first_draws = state_digest(self._seeder.held)
        """Equal in two workers that would draw the same numbers under torch's loader."""
        self._fetcher = Fetcher(recipe, self._seeder)
        self._checker = Checker(recipe, self._fetcher)
        has_lane = config.seeds_as_torch and not recipe.is_shared
        self._lane = Lane(recipe, self._seeder.held) if has_lane else None
        self._shared_stream: SharedStream | None = None
        if config.shares_stream:
            lane = Lane(recipe, self._seeder.held)
            self._shared_stream = SharedStream(recipe, config, link, lane, watch)
        self._stream: tuple[int, Tracker, Iterator[Any]] | None = None
        """The number of the finite stream's present iteration, and what is left of it."""
        self._endless: Iterator[Any] | None = None
        self._start = recipe.positions[config.number] if recipe.positions else StreamPosition()
        self._stream_state = b""
        self._doing = ""
        self._progress_address: int | None = None

    def do(self, task: Task) -> None:
        """Do a task and answer it. An exception of the user's code is part of the answer."""
        _images.stay_native()
        notes = Notes()
        if isinstance(task, CheckFiles):
            change = first_change(task.notes)
            failure: Cause | None = FileChanged(change) if change else None
        elif isinstance(task, StreamStep):
            assert self._shared_stream and self._files
            with self._files.noting():
                failure, notes = self._shared_stream.do(task)
            files, kept_files = self._files.take()
            notes = notes._replace(files=files, kept_files=kept_files)
        elif self._lane and isinstance(task, (Fetch, ReadStream)) and task.lane_start is not None:
            failure, notes = self._attempt(task), Notes(self._lane.after_batch())
        elif self._files and not isinstance(task, Collate):
            with self._files.noting():
                failure = self._attempt(task)
            notes = Notes(b"", *self._files.take())
        elif self._lane:
            # A seeded task, such as a substitute's, may come between two of the lane's batches,
            # and must leave the lane's generators as they were.
            self._seeder.hold(self._lane.held)
            with self._seeder.preserved():
                failure = self._attempt(task)
        else:
            failure = self._attempt(task)
        if isinstance(task, ReadStream):
            notes = notes._replace(stream_state=self._stream_state)
        self.link.finish(failure, notes)

    def _attempt(self, task: Task) -> Cause | None:
        codec = self._recipe.codec
        try:
            match task:
                case Fetch():
                    keys = self._take_up(task.origin)
                    self._restore_lane(task.lane_start, keys)
                    errors = {
                        row: Failure.of(error, describe(keys[row])).pack(codec)
                        for row, error in self._fetch(task).items()
                    }
                    return RowErrors(errors) if errors else None
                case Check():
                    self._doing = "making another job's samples again"
                    self._take_up(task.origin)
                    return self._checker.check(task.origin, codec.samples_of(task.pieces))
                case Collate():
                    self._doing = "reading samples for collate_fn"
                    self._collate(codec.samples_of(task.pieces), task.seed)
                case ReadStream():
                    self._restore_lane(task.lane_start, [])
                    self._read_stream(task)
                case ReadEndless():
                    self._read_endless(task.rows)
        except Exception as error:
            return TaskError(Failure.of(error, self._doing).pack(codec))
        return None

    def _restore_lane(self, start: bytes | None, keys: list[Any]) -> None:
        if start and self._lane:
            self._doing, first = "restoring a worker's generators", Origin(keys[:1], [])
            self._lane.restore(start, lambda: keys and self._fetcher.fetch(first))

    def _take_up(self, origin: Origin) -> list[Any]:
        """Turn the origin's keys into the dataset's own, and let the hub see which is in hand."""
        word, recipe = self.link.progress(), self._recipe
        # The word moves only with a new hub. The old view keeps its address from being used again.
        address = word and word.__array_interface__["data"][0]
        if address != self._progress_address:
            self._progress_address = address
            self._fetcher.progress = np.asarray(word).data.cast("I") if word else [0]  # type: ignore[assignment]
        origin.keys[:] = recipe.base_keys([recipe.codec.load_key(key) for key in origin.keys])
        return origin.keys

    def _fetch(self, task: Fetch) -> Errors:
        self._doing, codec = "fetching a batch", self._recipe.codec
        # A task that keeps killing its worker is done sample by sample, to find which one does.
        is_laned = task.lane_start is not None and not task.one_by_one
        if is_laned and self._recipe.fetches_batches:
            self._doing = f"the batch of {describe_some(task.origin.keys, _NAMED_KEYS)}"
        # Images may be written straight into the block, unless the user's code sees them first.
        is_seen = task.collate_seed is not None or task.one_by_one or self._recipe.fetches_batches
        accepted = None if is_seen else self._recipe.dataset
        # A lane's generators go on from its last batch, so its rows get no seeds.
        origin = Origin(task.origin.keys, []) if is_laned else task.origin
        # Rows that are collated in the same task reach no other job.
        watch = self._config_watch if task.collate_seed is None else None
        with unwritten.Accepted(accepted, seeds_each_row=not is_laned):
            if watch:
                fetch = partial(self._fetcher.fetch, origin, task.deadly, task.one_by_one)
                samples, errors = watch.run(fetch, count_errors=lambda fetched: len(fetched[1]))
            else:
                samples, errors = self._fetcher.fetch(origin, task.deadly, task.one_by_one)
        if self._recipe.is_shared:
            monai.forget_transform_ids(samples)
        if errors and (
            task.collate_seed is not None or (is_laned and not self._recipe.skips_errors)
        ):
            return errors
        if task.collate_seed is not None:
            self._collate(samples, None if is_laned else task.collate_seed)
            return errors

        rows = [row for row in range(len(task.origin.keys)) if row not in errors]
        if isinstance(samples, dict) or len(samples) != len(rows):
            raise InvalidArgument(
                f"__getitems__ must return one sample for each of its {len(rows)} indices, "
                "unless the loader has a collate_fn and shares nothing"
            )
        # A sample may hold the config, and pickling it then reads every entry.
        watching = watch or _UNWATCHED
        try:
            with watching:
                encoded = codec.encode(list(samples), is_laned and not self._recipe.batched)
        except Exception:
            if self._recipe.fetches_batches and not (errors or task.one_by_one):
                # The hub takes every block with a failure to have been fetched one by one.
                return self._fetch(task._replace(one_by_one=True))
            with watching:
                encoded = codec.encode(_portable(rows, samples, errors, codec))
        if watch and watch.reads:
            raise UncountedRead(*sorted(watch.reads))
        self._write(encoded)
        return errors

    def _collate(self, samples: Any, seed: int | None) -> None:
        self._doing = "collate_fn"
        if seed is not None:
            self._seeder.seed(seed)
        batch = self._recipe.collate(samples)
        self._doing = "sending the result of collate_fn"
        # A collated batch never leaves its host, so it may hold any object.
        self._write(ANY_OBJECT.encode([batch], keeps_layout=True))

    def _read_stream(self, task: ReadStream) -> None:
        """Write the next batch of a finite stream, or nothing at its end."""
        self._doing, recipe = "iterating over the dataset", self._recipe
        if self._stream is None or self._stream[0] != task.iteration:
            tracker = self._new_tracker()
            self._stream = task.iteration, tracker, iter(tracker)
        _, tracker, rest = self._stream
        if not (samples := recipe.next_samples(rest, task.rows)):
            return
        state = StreamState(tracker.snapshot(), tracker.is_stateful, task.collate)
        self._stream_state = state.pack()
        if task.collate:
            self._collate(samples, None)
        else:
            self._write(recipe.codec.encode(samples, not recipe.batched))

    def _read_endless(self, rows: int) -> None:
        self._doing = "iterating over the dataset"
        # A generator that has raised is finished. So after an error the next task starts a new one.
        rest, self._endless = self._endless or iter(self._new_tracker()), None
        samples, self._endless = list(itertools.islice(rest, rows)), rest
        if len(samples) < rows:
            raise InvalidArgument(
                "order='latest' needs an endless dataset, and this one ended. Leave order= out"
            )
        self._write(self._recipe.codec.encode(samples))

    def _new_tracker(self) -> Tracker:
        """Only a worker's first iteration begins at the position of a loaded state."""
        tracker, self._start = Tracker.at(self._recipe.dataset, self._start), StreamPosition()
        return tracker

    def _write(self, encoded: Encoded) -> None:
        write(self.link, encoded)


def _portable(rows: list[int], samples: Sequence[Any], errors: Errors, codec: Codec) -> list[Any]:
    """Keep the samples that can leave the process, and note the exception of each other."""
    kept = []
    for row, sample in zip(rows, samples, strict=True):
        try:
            codec.encode([sample])
        except Exception as error:
            errors[row] = error
        else:
            kept.append(sample)
    return kept
