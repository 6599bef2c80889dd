"""Trainers that read as fast as they can, counted over one common window after warming up."""

import time

from . import usage
from .crew import Crew, read_for_ever
from .job import MIB

_WARM_BATCHES = 2
_STEP = 0.5
_MOST_STEPS = 30
_GROWTH = 16 * MIB


def _warm_up(crew, job):
    """Until everyone is under way, and caches and windows have filled."""
    crew.wait(lambda: min(map(len, crew.deliveries)) >= _WARM_BATCHES, "warming up")
    peak = usage.machine_bytes()
    for _ in range(_MOST_STEPS if job.settles else 1):
        time.sleep(_STEP)
        before, peak = peak, max(peak, usage.machine_bytes())
        if peak - before < _GROWTH:
            return


def _reading(processes, hubs):
    return time.monotonic(), usage.cpu_seconds(hubs), usage.cpu_seconds(processes)


def measure(job):
    with Crew(job, read_for_ever) as crew:
        _warm_up(crew, job)
        processes = usage.descendants()
        hubs = usage.hubs(processes)
        start, hub_before, cpu_before = _reading(processes, hubs)
        time.sleep(job.seconds)
        end, hub_after, cpu_after = _reading(usage.descendants(), hubs)
        memory = usage.memory_bytes()
        crew.wait(lambda: all(each.times()[-1] > end for each in crew.deliveries), "stalled", 20)
        crew.check()

    before = [each.count_at(start) for each in crew.deliveries]
    after = [each.count_at(end) for each in crew.deliveries]
    batches = sum(after) - sum(before)
    if job.loader == "potluck":
        # Trainers that catch up with the leader read what was prepared before the window.
        batches = min(batches, job.trainers * (max(after) - max(before)))
    items = batches * (job.batch_size or 1)
    figures = {
        "rate": items / (end - start),
        "cpu_us": (cpu_after - cpu_before) / items * 1e6,
        "memory_mib": memory / MIB,
        "first_batch_s": max(each.times()[0] for each in crew.deliveries) - crew.began,
    }
    if hubs:
        figures["hub_us"] = (hub_after - hub_before) / batches * 1e6
    return figures
