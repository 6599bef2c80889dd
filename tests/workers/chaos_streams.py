"""Kills and stops the processes of eight jobs that share two finite streams, at random.

Each batch must be the one that torch's loader gives. A job may fail only because its own worker
was killed, and then goes on with a new loader.
"""

import collections
import itertools
import random
import signal
from dataclasses import dataclass
from pathlib import Path

from chaos_faults import stop, strike_process, strike_repeatedly, wake
from chaos_stream_checks import check, torch_passes

from harness import Trainer, assert_nothing_left, signal_if_there, wait_until
from samples import stack
from stream_job import SEEDS, Kind, Plain, Stateful, note, read_passes, stack_and_scribble

KINDS = [
    Kind(Plain, 8, persistent_workers=True),
    Kind(Plain, 5, stack_and_scribble),
    Kind(Plain, 16, drop_last=True),
    Kind(Plain, 12, stack, persistent_workers=True),
    Kind(Stateful, 7, persistent_workers=True),
    Kind(Stateful, 16, stack_and_scribble, persistent_workers=True),
    Kind(Stateful, 10),
    Kind(Stateful, 6, stack, drop_last=True),
]
FAULTS_IN_A_ROUND = 50
"""A hang is looked for after each round, since a later fault could end it unnoticed."""
LONG_RUN = 200
"""Among so many faults, some are sure to take a lane's supplier away, and some a job's worker."""
FEW_HITS = "shares nothing with its neighbours"
"""A job may rightly warn of that if it has fallen out of the window, or is first at a new seed."""


@dataclass
class Report:
    faults: collections.Counter
    streams: dict[str, collections.Counter]
    """What the jobs over each stream have been through."""


class Table:
    """The jobs, each replaced when it is killed."""

    def __init__(self, folder, kinds):
        self.folder, self.kinds = Path(folder), kinds
        self.reports = [self.folder / str(place) for place in range(len(kinds))]
        self.trainers = [self.seat(place) for place in range(len(kinds))]

    def seat(self, place):
        kind, report = self.kinds[place], self.reports[place]
        waiting_list = self.folder / kind.stream.__name__
        report.touch()
        waiting_list.touch()
        return Trainer().run_in_background(read_passes, kind, report, waiting_list)

    def strike(self, rng, stopped):
        return strike_process(self, rng, stopped)

    def kill_worker(self, place, pid):
        signal_if_there(pid, signal.SIGKILL)
        note(self.reports[place], "killed", pid)

    def assert_well(self, trainer):
        # A worker that gives up sharing still delivers the right batches, so only its log tells.
        log = trainer.log()
        warnings = [line for line in log.splitlines() if "Warning" in line]
        assert "Traceback" not in log and all(FEW_HITS in it for it in warnings), log
        assert trainer.process.poll() is None, log

    def passes(self, place):
        """How many passes have come to their end. A job that has failed is not waited for."""
        self.assert_well(self.trainers[place])
        return self.reports[place].read_bytes().count(b'["end"]')

    def settle(self, but=None):
        """Wait until each job has come to the end of a pass, except the one at place `but`."""
        marks = {place: self.passes(place) for place in range(len(self.kinds)) if place != but}
        wait_until(lambda: all(self.passes(place) > mark for place, mark in marks.items()), 60)

    def settle_beside_stopped_job(self, place, stopped):
        """A random stop ends by itself, so it cannot show that nobody waits for it."""
        trainer = self.trainers[place]
        for pid in [trainer.pid, *trainer.workers()]:
            stop(stopped, pid, float("inf"))
        self.settle(but=place)
        wake(stopped, float("inf"))


def run(faults, seed, folder, kinds=KINDS):
    rng, table = random.Random(seed), Table(folder, kinds)
    stopped, struck = [], collections.Counter()
    try:
        # Torch's batches are made now, since this process would only wait for the jobs to start.
        for kind, base_seed in itertools.product(kinds, range(SEEDS)):
            torch_passes(kind, base_seed)
        wait_until(lambda: all(map(table.passes, range(len(kinds)))), 60)
        while left := faults - struck.total():
            struck += strike_repeatedly(table, min(left, FAULTS_IN_A_ROUND), rng, stopped)
            table.settle()
            table.settle_beside_stopped_job(rng.randrange(len(kinds)), stopped)
        for report in table.reports:
            report.with_suffix(".stop").touch()
        wait_until(lambda: all(b'["done"]' in it.read_bytes() for it in table.reports), 60)
        for trainer in table.trainers:
            assert trainer.answer()
            table.assert_well(trainer)
            trainer.quit()
    finally:
        wake(stopped, float("inf"))
        for trainer in table.trainers:
            trainer.discard()
    assert_nothing_left()
    report = Report(struck, {kind.stream.__name__: collections.Counter() for kind in kinds})
    for kind, path in zip(kinds, table.reports, strict=True):
        report.streams[kind.stream.__name__].update(check(kind, path))
    for counts in report.streams.values():
        # The quiet start alone would give a long run a few hits.
        assert counts["hits"] > counts["batches"] / 2, report
        assert faults < LONG_RUN or (counts["catch_ups"] and counts["errors"]), report
    return report
