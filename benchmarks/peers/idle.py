"""The CPU that is used while every trainer has stopped reading in the middle of a pass."""

import time

from . import usage
from .crew import Crew

_PREFETCH_SECONDS = 1


def measure(job):
    passes = []

    def train(open_loader, deliveries, _number):
        passes.append(iter(open_loader()))
        deliveries.take(next(passes[0]))

    with Crew(job, train) as crew:
        crew.wait(lambda: all(crew.deliveries), "starting")
        time.sleep(_PREFETCH_SECONDS)
        processes = usage.descendants()
        start, before = time.monotonic(), usage.cpu_seconds(processes)
        time.sleep(job.seconds)
        end, after = time.monotonic(), usage.cpu_seconds(processes)
        crew.check()
    return {"idle_percent": (after - before) / (end - start) * 100}
