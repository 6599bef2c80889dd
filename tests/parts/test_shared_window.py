import gc
import itertools
import queue
import random
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from potluck import SharedWindow
from potluck.errors import Cancelled, InvalidArgument


def counting(room):
    return SharedWindow(itertools.count(), room * 8)


def read(window, trainer, count):
    return [window.get(trainer) for _ in range(count)]


class Fed:
    """A source that gives, or raises, what the test puts in."""

    def __init__(self, *items):
        self.items, self.starved = queue.Queue(), threading.Event()
        for item in items:
            self.items.put(item)

    def __next__(self):
        if self.items.empty():
            self.starved.set()
        item = self.items.get(timeout=30)
        if isinstance(item, Exception):
            raise item
        return item


def test_trainers_that_take_turns_read_everything():
    window = SharedWindow(itertools.count(), 1024)
    for value in range(10):
        assert [window.get(str(trainer)) for trainer in range(10)] == [value] * 10


def test_slow_and_new_trainers_go_on_from_the_oldest_element():
    window = counting(5)
    assert window.get("slow") == 0
    assert read(window, "fast", 20) == list(range(20))
    assert window.get("slow") == 15
    assert read(window, "fast", 80) == list(range(20, 100))
    assert window.get("slow") == 95
    assert {window.get(str(newcomer)) for newcomer in range(100)} == {95}


def test_any_trainer_extends():
    window = counting(1)
    for trainer, first in zip("ABABC", range(0, 10, 2), strict=True):
        assert read(window, trainer, 3) == [first, first + 1, first + 2]


def test_only_the_extender_misses():
    window = counting(128)
    read(window, "A", 10)
    assert (window.stats().misses, window.stats().hits) == (10, 0)
    read(window, "B", 10)
    assert (window.stats().misses, window.stats().hits) == (10, 10)


def test_bytes_stop_at_exactly_full():
    window = counting(5)
    for size in [8, 16, 24, 32, 40, 40, 40]:
        window.get("A")
        assert window.stats().bytes == size


def test_the_default_size_adds_up_nested_values():
    window = SharedWindow([{"x": np.zeros(100, np.float32), "y": (1, "é", b"abc")}], 1024)
    window.get("A")
    assert window.stats().bytes == 400 + 8 + 2 + 3


def test_concurrent_trainers_only_move_forward():
    window = counting(3)

    def train(trainer):
        return [time.sleep(random.random() / 1e4) or window.get(trainer) for _ in range(200)]

    with ThreadPoolExecutor(10) as threads:
        for values in threads.map(train, "0123456789"):
            assert values == sorted(set(values))


def test_callers_with_one_id_split_the_sequence():
    window = counting(3)
    with ThreadPoolExecutor(10) as threads:
        parts = threads.map(lambda _: read(window, "A", 100), range(10))
        assert sorted(itertools.chain(*parts)) == list(range(1000))


def test_errors_go_to_the_extender_and_a_finite_source_ends():
    errors = [KeyError(), Cancelled(), OSError()]
    source = Fed("a", errors[0], "b", errors[1], "c", errors[2], StopIteration())
    window = SharedWindow(source, 1024)
    for value, error in zip("abc", errors, strict=True):
        assert window.get("first") == value
        with pytest.raises(type(error)):
            window.get("first")
    assert not window.cancelled
    assert read(window, "later", 3) == ["a", "b", "c"]
    for trainer in ["first", "later", "first"]:
        with pytest.raises(StopIteration):
            window.get(trainer)
    assert window.stats() == (3, 3, 3)


def test_bad_sizes_leave_the_window_usable():
    window = SharedWindow(["65", "-1", "many", "64"], 64, size_of=int)
    for message in ["65 bytes exceeds max_bytes=64", "size_of.*-1", "many"]:
        with pytest.raises(ValueError, match=message):
            window.get("A")
    assert window.get("A") == "64"


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: counting(1).get(""),
        lambda: counting(1).get(3),
        lambda: counting(-1),
        lambda: counting(1).cancel("stop"),
    ],
)
def test_bad_arguments(misuse):
    with pytest.raises(InvalidArgument):
        misuse()


@pytest.mark.parametrize(("error", "kind"), [(None, Cancelled), (KeyError("stop"), KeyError)])
def test_a_running_source_blocks_neither_cached_reads_nor_cancel(error, kind):
    source = Fed(0)
    window = SharedWindow(source, 64)
    window.get("A")
    with ThreadPoolExecutor(2) as threads:
        extender = threads.submit(window.get, "A")
        source.starved.wait()
        assert window.get("B") == 0
        waiter = threads.submit(window.get, "B")
        window.cancel(error)
        window.cancel(OSError("too late"))
        assert isinstance(waiter.exception(), kind)
        assert not extender.done()
        source.items.put(1)
        assert isinstance(extender.exception(), kind)
    assert window.cancelled
    with pytest.raises(kind):
        window.get("cached")


def test_ctrl_c_interrupts_a_waiting_reader():
    source = Fed()
    window = SharedWindow(source, 64)
    with ThreadPoolExecutor(1) as threads:
        extender = threads.submit(window.get, "A")
        source.starved.wait()
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            window.get("B")
        assert not extender.done()
        source.items.put(7)
    assert window.get("B") == 7


def test_callbacks_may_come_back_to_the_window():
    seen = []

    class Element:
        def __del__(self):
            seen.append(window.stats().misses)

    def size_of(_):
        with pytest.raises(InvalidArgument, match="its own window"):
            read(window, "inner", 2)
        return 8

    window = SharedWindow(iter(Element, None), 8, size_of)
    window.get("A")
    window.get("A")
    assert seen == [2]


def test_a_cycle_through_the_source_is_collected():
    source = Fed()
    source.window = SharedWindow(source, 8)
    alive = weakref.ref(source)
    del source
    gc.collect()
    assert alive() is None
