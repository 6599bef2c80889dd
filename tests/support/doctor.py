"""Asks `potluck doctor` about loaders of this process."""

import contextlib
import itertools
import os
import threading

from harness import potluck, wait_until


def doctor_says(words):
    """The first report that has these words. A busy machine may show the doctor no work at all."""
    return wait_until(
        lambda: words in (text := " ".join(potluck("doctor", "--seconds", "1").split())) and text
    )


@contextlib.contextmanager
def being_read(*loaders):
    """Each loader is read slowly, pass after pass, in a thread of its own."""
    stop = threading.Event()

    def read(loader):
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        while not stop.wait(0.02):
            next(batches)

    threads = [threading.Thread(target=read, args=[it]) for it in loaders]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


@contextlib.contextmanager
def on_one_cpu():
    """Holds for the threads and processes that this thread starts meanwhile."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(allowed)])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
