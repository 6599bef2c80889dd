"""Kills and stops the processes of eight trainers at random. `make chaos` runs it at length.

Now and then a guest joins them, whose samples differ or whose workers begin to fail or hang.
Each trainer checks every byte that it gets, and that each pass is exact and has no copy again.
Two of them are never killed, and their memory and descriptors must stay flat.
After that, `chaos_streams.py` does the same to jobs that share finite streams.
"""

import argparse
import collections
import os
import random
import signal
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import chaos_streams
import psutil
from chaos_faults import strike_process, strike_repeatedly, wake

from harness import Trainer, assert_nothing_left, signal_if_there, wait_until

DATASET = {"length": 240, "width": 2048, "delay": 0.0005}
KINDS = [
    {"num_workers": 2, "persistent_workers": True},
    {"batch_size": 5, "collate_fn": "stack_and_scribble"},
    {"batch_size": 16},
    {"num_workers": 0},
    {"num_workers": 2, "batch_size": 3},
    {"batch_size": 24, "collate_fn": "stack", "persistent_workers": True},
    {"seed": 1},
    {"seed": 1, "batch_size": 12, "collate_fn": "stack"},
]
SURVIVORS = 2


@dataclass
class Report:
    faults: collections.Counter
    batches: int
    descriptors: list[tuple[int, int]]
    """Of each survivor, before and after."""
    megabytes: list[tuple[float, float]]


class Table:
    """The eight trainers, each replaced when it is killed."""

    def __init__(self, folder):
        # Potluck watches the files in a folder that the dataset names. If the growing reports were
        # in that one, every pass would begin with new workers.
        self.folder, self.quirks = Path(folder), Path(folder, "quirks")
        self.quirks.mkdir()
        self.dataset, self.guest = {**DATASET, "quirks": str(self.quirks)}, None
        self.trainers = [self.seat(place) for place in range(len(KINDS))]

    def seat(self, place):
        trainer = Trainer(self.dataset, window="2MiB", **KINDS[place])
        return trainer.check_passes_in_background(self.folder / str(place))

    def invite(self, quirk):
        self.dismiss_guest()
        self.guest = Trainer(self.dataset, window="2MiB")
        # A difference that began after its admission could rightly reach the others for a while.
        if quirk != "differ":
            self.guest.read_in_background(4)
        self.guest.begin_pass_with_quirk_in_background(quirk)

    def dismiss_guest(self):
        if self.guest:
            self.guest.discard()
            (self.quirks / str(self.guest.pid)).unlink(missing_ok=True)

    def batches(self):
        files = [self.folder / str(place) for place in range(len(KINDS))]
        return [file.read_bytes().count(b"\n") if file.exists() else 0 for file in files]

    def descriptor_counts(self):
        """Of each survivor, the counts that it has taken between its passes."""
        files = [self.folder / f"{place}.fds" for place in range(SURVIVORS)]
        return [list(map(int, it.read_text().split())) if it.exists() else [] for it in files]

    def settle(self):
        """Wait until everyone reads again, and measure the survivors."""
        batch_marks = [count + 100 for count in self.batches()]
        pass_marks = [len(counts) + 4 for counts in self.descriptor_counts()]

        def has_settled():
            progress = [*self.batches(), *map(len, self.descriptor_counts())]
            return all(map(int.__ge__, progress, batch_marks + pass_marks))

        wait_until(has_settled, 60)
        # A background thread may hold a descriptor for a moment, but a leak shows in every count.
        descriptors = [statistics.median(counts[-3:]) for counts in self.descriptor_counts()]
        memory = [psutil.Process(it.pid).memory_info() for it in self.trainers[:SURVIVORS]]
        return descriptors, [(m.rss - m.shared) / 1e6 for m in memory]

    def strike(self, rng, stopped):
        """Cause one fault, and name it. None if there was no such process just now."""
        if rng.random() < 0.15:
            self.invite(quirk := rng.choice(["differ", "raise", "hang", "crash"]))
            return f"guest: {quirk}"
        return strike_process(self, rng, stopped, SURVIVORS)

    def kill_worker(self, place, pid):
        signal_if_there(pid, signal.SIGKILL)

    def assert_well(self, trainer):
        assert "Traceback" not in trainer.log(), trainer.log()
        assert trainer.process.poll() is None, trainer.log()


def run(faults, seed, folder):
    rng, table, stopped = random.Random(seed), Table(folder), []
    try:
        descriptors, megabytes = table.settle()
        struck = strike_repeatedly(table, faults, rng, stopped)
        table.dismiss_guest()
        after = table.settle()
        for place, trainer in enumerate(table.trainers):
            (table.folder / f"{place}.stop").touch()
            assert trainer.answer()
            trainer.quit()
    finally:
        wake(stopped, float("inf"))
        table.dismiss_guest()
        for trainer in table.trainers:
            trainer.discard()
    assert_nothing_left()
    pairs = [
        list(zip(*both, strict=True)) for both in zip((descriptors, megabytes), after, strict=True)
    ]
    report = Report(struck, sum(table.batches()), *pairs)
    assert all(late <= early for early, late in report.descriptors), report
    assert all(late <= early + 8 for early, late in report.megabytes), report
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--stream-faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    for part, faults in (run, options.faults), (chaos_streams.run, options.stream_faults):
        if faults:
            with tempfile.TemporaryDirectory() as runtime, tempfile.TemporaryDirectory() as reports:
                os.environ["POTLUCK_DIR"] = runtime
                print(part(faults, options.seed, reports), flush=True)
