import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from potluck.batching import BatchScheduler, Retrier
from potluck.errors import Cancelled, Internal, InvalidArgument, Unavailable


class Clock:
    def __init__(self):
        self.time = 1000.0

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds


class Negator:
    """Records its batches. While `gate` is clear, it stays in the first."""

    def __init__(self):
        self.batches, self.entered, self.gate = [], threading.Event(), threading.Event()
        self.gate.set()

    def __call__(self, batch):
        self.batches.append(list(batch))
        self.entered.set()
        assert self.gate.wait(30)
        return [-row for row in batch]

    def occupy(self, scheduler, rows):
        self.gate.clear()
        scheduler.schedule([0] * rows)
        self.entered.wait()
        self.batches.clear()


@pytest.fixture
def process():
    return Negator()


def frozen(process, size, **options):
    """A scheduler whose timeout never comes."""
    return BatchScheduler(process, max_batch_size=size, batch_timeout=1, clock=Clock(), **options)


def test_a_full_batch_runs_and_closing_runs_the_rest(process):
    with frozen(process, 3) as scheduler:
        futures = [scheduler.schedule(task) for task in ([1], [2, 3], [4])]
        assert futures[1].result(30) == [-2, -3]
        assert scheduler.num_enqueued == 1
    assert [future.result(0) for future in futures] == [[-1], [-2, -3], [-4]]
    assert process.batches == [[1, 2, 3], [4]]
    with pytest.raises(Cancelled):
        scheduler.schedule([5])


def test_the_first_task_sets_the_deadline(process):
    clock = Clock()
    scheduler = BatchScheduler(process, 10, batch_timeout=1, clock=clock)
    first = scheduler.schedule([1])
    clock.sleep(0.75)
    scheduler.schedule([2])
    clock.sleep(0.25)
    assert first.result(30) == [-1]
    assert process.batches == [[1, 2]]


def test_without_a_timeout_tasks_gather_while_the_runner_is_busy(process):
    with BatchScheduler(process, 10, clock=Clock()) as scheduler:
        assert scheduler.capacity == 100
        process.occupy(scheduler, 1)
        futures = [scheduler.schedule([n]) for n in (1, 2, 3)]
        assert futures[1].cancel()
        process.gate.set()
        assert futures[2].result(30) == [-3]
    assert process.batches == [[1, 3]]


def test_a_full_queue_is_unavailable(process):
    with frozen(process, 10, max_enqueued_batches=2) as scheduler:
        process.occupy(scheduler, 10)
        scheduler.schedule([1] * 6)
        scheduler.schedule([2] * 6)
        with pytest.raises(Unavailable, match="room for 4 rows, not 5"):
            scheduler.schedule([3] * 5)
        assert (scheduler.capacity, scheduler.num_enqueued) == (4, 2)
        scheduler.schedule([4] * 4)
        process.gate.set()
    assert process.batches == [[1] * 6, [2] * 6 + [4] * 4]


@pytest.mark.parametrize("task", [[], [0] * 11, 7, {1}])
def test_a_task_that_can_never_run_is_invalid(process, task):
    with frozen(process, 10) as scheduler, pytest.raises(InvalidArgument):
        assert scheduler.max_task_size == 10
        scheduler.schedule(task)


def test_a_large_task_is_cut_and_joined(process):
    with frozen(process, 4, split=True) as scheduler:
        assert scheduler.max_task_size == 40
        scheduler.schedule([9])
        future = scheduler.schedule(range(8))
    assert process.batches == [[9, 0, 1, 2], [3, 4, 5, 6], [7]]
    assert future.result(0) == [-n for n in range(8)]


def test_padding_repeats_a_real_row_and_is_dropped(process):
    with frozen(process, 8, allowed_batch_sizes=[2, 5, 8]) as scheduler:
        future = scheduler.schedule([1, 2, 3])
    assert (process.batches, future.result(0)) == ([[1, 2, 3, 1, 1]], [-1, -2, -3])


def test_queues_take_turns(process):
    with frozen(process, 1, key=lambda task: task[0] // 10) as scheduler:
        process.occupy(scheduler, 1)
        for row in (11, 12, 13, 21, 22):
            scheduler.schedule([row])
        process.gate.set()
    assert process.batches == [[11], [21], [12], [22], [13]]


@pytest.mark.parametrize(("bad", "kind"), [(lambda _: 1 / 0, ZeroDivisionError), (set, ValueError)])
def test_a_failed_batch_fails_its_tasks_and_no_others(bad, kind):
    with frozen(lambda batch: bad(batch) if 0 in batch else batch, 2, split=True) as scheduler:
        failed, later = scheduler.schedule([0, 0, 1]), scheduler.schedule([2])
    assert isinstance(failed.exception(0), kind)
    assert later.result(0) == [2]


def test_threads_get_their_own_rows_through_a_retrier():
    with BatchScheduler(np.negative, 4, max_enqueued_batches=2, split=True) as scheduler:
        retrier = Retrier(scheduler, max_time=60)
        tasks = [np.arange(n, n + 1 + n % 7) for n in range(300)]
        with ThreadPoolExecutor(8) as threads:
            for task, future in zip(tasks, threads.map(retrier.schedule, tasks), strict=True):
                np.testing.assert_array_equal(future.result(30), -task, strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch_size": 0},
        {"max_batch_size": 1.5},
        {"max_enqueued_batches": -1},
        {"batch_timeout": -1},
        {"batch_timeout": float("nan")},
        {"allowed_batch_sizes": [4]},
        {"allowed_batch_sizes": [4, 2, 1000]},
    ],
)
def test_bad_options_are_named(process, options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        BatchScheduler(process, **options)


class Reluctant:
    """Fails until attempt number `success`, and records when it was asked, in µs."""

    num_enqueued, capacity, max_task_size = 7, 42, 1000

    def __init__(self, success=None, kind=Unavailable, takes=0):
        self.clock, self.attempts, self.taken = Clock(), [], []
        self.success, self.kind, self.takes = success, kind, takes

    def schedule(self, task):
        self.attempts.append(round((self.clock.time - 1000) * 1e6))
        self.clock.sleep(self.takes)
        if len(self.attempts) != self.success:
            raise self.kind(f"attempt {len(self.attempts)}")
        self.taken.append(task)
        return "ticket"

    def retrier(self, **options):
        return Retrier(self, clock=self.clock, **options)


def test_the_getters_are_the_schedulers():
    retrier = Retrier(Reluctant())
    assert (retrier.num_enqueued, retrier.capacity, retrier.max_task_size) == (7, 42, 1000)


@pytest.mark.parametrize("kind", [InvalidArgument, Cancelled, Internal, KeyError])
def test_only_unavailable_is_retried(kind):
    scheduler = Reluctant(success=2, kind=kind)
    with pytest.raises(kind):
        scheduler.retrier().schedule("task")
    assert (scheduler.attempts, scheduler.taken) == ([0], [])


@pytest.mark.parametrize("budget", [1, 2, 3, 4])
@pytest.mark.parametrize("success", [1, 2])
def test_retries_succeed_exactly_within_the_budget(budget, success):
    scheduler = Reluctant(success)
    retrier = scheduler.retrier(max_time=budget * 1e-6, delay=1e-6)
    if budget >= success:
        assert (retrier.schedule("task"), scheduler.taken) == ("ticket", ["task"])
    else:
        with pytest.raises(Unavailable):
            retrier.schedule("task")
        assert scheduler.taken == []


def test_attempts_are_one_delay_apart():
    scheduler = Reluctant(success=3)
    scheduler.retrier(max_time=100e-6, delay=7e-6).schedule("task")
    assert scheduler.attempts == [0, 7, 14]


@pytest.mark.parametrize(
    ("options", "takes", "count"),
    [
        ({}, 0, 100),
        ({"max_time": 100e-6, "delay": 7e-6}, 0, 15),
        ({"max_time": 0}, 0, 1),
        ({}, 900e-6, 10),
    ],
)
def test_a_queue_that_stays_full_gives_its_last_error(options, takes, count):
    scheduler = Reluctant(takes=takes)
    with pytest.raises(Unavailable, match=f"attempt {count}$"):
        scheduler.retrier(**options).schedule("task")
    assert round((scheduler.clock.time - takes - 1000) * 1e6) == scheduler.attempts[-1]


@pytest.mark.parametrize("option", ["max_time", "delay"])
def test_negative_times_are_invalid(option):
    with pytest.raises(InvalidArgument, match=f"{option}.*-1"):
        Retrier(Reluctant(), **{option: -1})
