"""Lets one process compute an entry that several miss at the same moment.

Jobs with one seed ask for the same sample together, and jobs that start together load the same
large array. Waiting is always short, unless the other process is plainly at work.
"""

import os
import time
from collections.abc import Callable

from potluck._cache.disk import Disk

# Another process is waited for three times as long as a call takes, or at least this long.
_MIN_PATIENCE_NS = 50_000_000
# Before any call's time is known, a process that keeps working is waited for this long.
_MAX_FIRST_PATIENCE_NS = 60_000_000_000
_PROGRESS_INTERVAL_NS = 250_000_000
_MIN_PAUSE_NS, _MAX_PAUSE_NS = 100_000, 20_000_000


class Turns:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._has_waited_in_vain = False
        self.has_waited = False
        """Whether the last claim was got only after another process had let go of it."""

    def claim(self, key: bytes, before_waiting: Callable[[], int]) -> bool:
        """Returns whether this process has the claim. `before_waiting` gives up what others may be
        waiting for, and says how long such a wait may take."""
        disk, self.has_waited = self._disk, False
        # Waiting is of no use while the cache takes nothing in.
        if not disk.is_admitting:
            return False
        if (holder := disk.claim(key)) is None:
            self._has_waited_in_vain = False
            return True
        if self._has_waited_in_vain:
            return False
        patience = max(_MIN_PATIENCE_NS, 3 * disk.compute_nanoseconds, before_waiting())
        began, progress = time.monotonic_ns(), _progress_of(holder)
        if progress and not disk.compute_nanoseconds:
            patience = max(patience, _PROGRESS_INTERVAL_NS)
        while (holder := disk.claim(key)) is not None:
            waited = time.monotonic_ns() - began
            if waited > patience:
                earlier, progress = progress, _progress_of(holder)
                is_first = not disk.compute_nanoseconds and waited < _MAX_FIRST_PATIENCE_NS
                if not (is_first and progress and progress != earlier):
                    self._has_waited_in_vain = True
                    return False
                patience += _PROGRESS_INTERVAL_NS
            pause = max(waited // 4, disk.compute_nanoseconds // 4, _MIN_PAUSE_NS)
            time.sleep(min(pause, _MAX_PAUSE_NS) / 1e9)
        self.has_waited = True
        return True


def _progress_of(pid: int) -> object:
    """Something that changes while the process computes or reads. None if it cannot be seen."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as status, open(f"/proc/{pid}/io", "rb") as io:
            fields = status.read().rpartition(b")")[2].split()
            # A process that only polls uses far less than a tick of 40 ms in an interval.
            ticks = (int(fields[11]) + int(fields[12])) * 25 // os.sysconf("SC_CLK_TCK")
            # One that waits for a CPU or for the disk is at work too, however little it gets done.
            is_held_up = fields[0] in (b"R", b"D")
            return ticks, int(io.read().split()[1]) >> 20, is_held_up and time.monotonic()
    except (OSError, IndexError, ValueError):
        return None
