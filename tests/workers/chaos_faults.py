"""The signals of a chaos run: which process gets which, and when."""

import collections
import contextlib
import signal
import time

import psutil

from harness import hubs, signal_if_there


def strike_repeatedly(table, count, rng, stopped):
    """Cause so many faults through `table.strike`, and count them by name."""
    struck = collections.Counter()
    while struck.total() < count:
        time.sleep(rng.expovariate(1 / 0.15))
        wake(stopped, time.monotonic())
        if fault := table.strike(rng, stopped):
            struck[fault] += 1
    wake(stopped, float("inf"))
    return struck


def strike_process(table, rng, stopped, survivors=0):
    """Kill or stop a process, and name the fault. None if there was no such process just now.

    The first `survivors` of the table's trainers are never killed.
    """
    place = rng.randrange(len(table.trainers))
    trainer = table.trainers[place]
    kind = rng.choice(["worker", "worker", "trainer", "hub"])
    kills = rng.random() < 0.6 and (kind != "trainer" or place >= survivors)
    pids = {"worker": trainer.workers, "hub": hubs, "trainer": lambda: [trainer.pid]}[kind]()
    if not pids:
        return None
    if kills and kind == "trainer":
        table.assert_well(trainer)
        trainer.discard()
        table.trainers[place] = table.seat(place)
    elif kills and kind == "worker":
        table.kill_worker(place, rng.choice(pids))
    elif kills:
        signal_if_there(rng.choice(pids), signal.SIGKILL)
    else:
        # Half the time a trainer stops as by Ctrl-Z, with its workers.
        whole = kind == "trainer" and rng.random() < 0.5
        for pid in pids + trainer.workers() if whole else [rng.choice(pids)]:
            stop(stopped, pid, time.monotonic() + rng.uniform(0.05, 2))
    return f"{'kill' if kills else 'stop'} {kind}"


def stop(stopped, pid, until):
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        process.suspend()
        stopped.append((until, process))


def wake(stopped, now):
    for entry in [entry for entry in stopped if entry[0] <= now]:
        stopped.remove(entry)
        with contextlib.suppress(psutil.Error):
            entry[1].resume()
