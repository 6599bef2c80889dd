"""A sweep whose trainers start at different times, and differ in speed and batch size.

A sleep stands in for the GPU. The ideal work is what the fastest active trainer consumes.
"""

import itertools
import multiprocessing
import time
from dataclasses import dataclass, replace

from . import datasets
from .crew import Crew
from .job import CORES

# Samples per second at speed 1: about half of what the cores can prepare.
_FULL_SPEED = 350 * min(CORES, 4)
_PASS_SECONDS = datasets.MIXED_IMAGES / _FULL_SPEED


@dataclass(frozen=True)
class _Trainer:
    start: float
    speed: float
    batch_size: int

    @property
    def passes(self):
        return max(1, round(6 * self.speed))


_TRAINERS = [
    _Trainer(0.37 * number * _PASS_SECONDS, speed, batch_size)
    for number, (speed, batch_size) in enumerate(
        [(0.6, 32), (1, 64), (0.33, 16), (0.9, 32), (0.5, 128), (0.8, 16), (0.2, 32), (0.7, 64)]
    )
]


def _ideal(deliveries):
    spans = [(each.times()[0], each.times()[-1]) for each in deliveries]
    ideal = 0
    for start, end in itertools.pairwise(sorted(itertools.chain(*spans))):
        active = [n for n, (first, last) in enumerate(spans) if first <= start and end <= last]
        if active:
            fastest = max(active, key=lambda number: _TRAINERS[number].speed)
            batches = deliveries[fastest].count_at(end) - deliveries[fastest].count_at(start)
            ideal += batches * _TRAINERS[fastest].batch_size
    return ideal


def measure(job):
    inexact, finished = multiprocessing.Value("i"), multiprocessing.Value("i")

    def train(open_loader, deliveries, number):
        trainer = _TRAINERS[number]
        time.sleep(trainer.start)
        step = trainer.batch_size / (trainer.speed * _FULL_SPEED)
        with open_loader(replace(job, batch_size=trainer.batch_size)) as loader:
            due = 0
            for _ in range(trainer.passes):
                seen = []
                for batch in loader:
                    deliveries.take(batch)
                    seen += batch[1].tolist()
                    due = max(due + step, time.monotonic())
                    time.sleep(max(0, due - time.monotonic()))
                with inexact.get_lock():
                    inexact.value += sorted(seen) != list(range(datasets.MIXED_IMAGES))
        with finished.get_lock():
            finished.value += 1

    with Crew(job, train) as crew:
        crew.wait(lambda: finished.value == job.trainers, "training")
    ideal = _ideal(crew.deliveries)
    delivered = sum(trainer.passes for trainer in _TRAINERS) * datasets.MIXED_IMAGES
    return {
        "work": datasets.tally_path(job).stat().st_size / ideal,
        "unshared_work": delivered / ideal,
        "inexact": inexact.value,
    }
