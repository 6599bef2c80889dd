"""The CPU time and memory of this process's descendants."""

import contextlib
import os
import time
from pathlib import Path

import psutil

_GONE = (OSError, psutil.Error)


def descendants():
    return psutil.Process().children(recursive=True)


def _total(measure, processes):
    total = 0
    for process in processes:
        with contextlib.suppress(*_GONE):
            total += measure(process)
    return total


def cpu_seconds(processes):
    """Of all their threads, and of the children that they have reaped."""

    def seconds(process):
        # The id that clock_getcpuclockid(3) gives. It counts nanoseconds, where /proc counts ticks.
        own = time.clock_gettime(~process.pid << 3 | 2)
        times = process.cpu_times()
        return own + times.children_user + times.children_system

    return _total(seconds, processes)


def hubs(processes):
    found = []
    for process in processes:
        with contextlib.suppress(*_GONE):
            if any(word.endswith("potluck/_servers/hub_script.py") for word in process.cmdline()):
                found.append(process)
    return found


def machine_bytes():
    """Cheap, and good only for seeing growth: it counts every process."""
    fields = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(each[1]) * 1024 for each in fields if each[0] in ("AnonPages:", "Shmem:"))


def memory_bytes():
    """PSS, with each shared-memory file counted whole, since PSS misses pages that nobody maps.

    This process is included: it holds a share of the pages that its forks inherited.
    """
    files = {}

    def private_bytes(process):
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(*_GONE):
                if os.readlink(link).startswith(("/memfd:", "/dev/shm/")):
                    status = link.stat()
                    files[status.st_dev, status.st_ino] = status.st_blocks * 512
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
        fields = (line.split() for line in lines)
        return sum(int(each[1]) * 1024 for each in fields if each[0] in ("Pss_Anon:", "Pss_File:"))

    return _total(private_bytes, [psutil.Process(), *descendants()]) + sum(files.values())
