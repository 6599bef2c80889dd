"""How long training pauses after each fault. Run it with `PYTHONPATH=tests/support`.

Four trainers read a batch every few milliseconds. One fault is caused, and the figure is the
longest gap between two batches of any trainer that was not itself struck.
"""

import itertools
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

from harness import Trainer, hubs, signal_if_there, wait_until
from potluck._commands.demo.display import table

REPEATS = 5
WATCH_SECONDS = 2.5
DATASET = {"length": 4000, "width": 2048, "delay": 0.001}

# Each gives the signal and its targets. The first trainer is the one that may be struck.
FAULTS = {
    "none": lambda first: (0, []),
    "a worker is killed": lambda first: (signal.SIGKILL, first.workers()),
    "the first trainer is killed": lambda first: (signal.SIGKILL, [first.pid]),
    "the hub is killed": lambda first: (signal.SIGKILL, hubs()),
    "a worker is stopped": lambda first: (signal.SIGSTOP, first.workers()),
    "a trainer is stopped, with its worker": lambda first: (signal.SIGSTOP, [-first.pid]),
    "the hub is stopped": lambda first: (signal.SIGSTOP, hubs()),
}


def longest_pause(fault):
    with tempfile.TemporaryDirectory() as runtime, tempfile.TemporaryDirectory() as folder:
        os.environ["POTLUCK_DIR"] = runtime
        reports, trainers = [Path(folder, str(number)) for number in range(4)], []
        try:
            for report in reports:
                trainers.append(Trainer(DATASET, window="16MiB").check_passes_in_background(report))
                wait_until(lambda report=report: report.exists() and report.stat().st_size > 500)
            number, targets = fault(trainers[0])
            struck = time.monotonic()
            for pid in targets:
                signal_if_there(pid, number)
            time.sleep(WATCH_SECONDS)
            times = [list(map(float, report.read_text().split())) for report in reports[1:]]
            end = time.monotonic()
            for pid in targets if number == signal.SIGSTOP else ():
                signal_if_there(pid, signal.SIGCONT)
        finally:
            for trainer in trainers:
                trainer.discard()
        wait_until(lambda: not hubs())
    pairs = (pair for each in times for pair in itertools.pairwise([*each, end]))
    return max(late - early for early, late in pairs if late > struck)


def main():
    rows = []
    for name, fault in FAULTS.items():
        pauses = [longest_pause(fault) for _ in range(REPEATS)]
        rows.append([name, f"{statistics.median(pauses):.2f}", f"{max(pauses):.2f}"])
    print(table([["fault", "median pause, s", "longest, s"], *rows]))


if __name__ == "__main__":
    main()
