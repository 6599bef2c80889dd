"""Counts the bytes that the kernel has read for a thread, which shows what compiled code reads."""

import _thread
import contextlib
import os

# Threads are woken by reading eight bytes, and no file is read in pieces this small.
_BYTES_PER_WAKEUP = 16
# These are taken now, because the names are intercepted while a counter is in use.
_open, _pread = os.open, os.pread


class ReadCounter:
    """Begins at zero. On a kernel that keeps no such counts, it stays there."""

    def __init__(self) -> None:
        # Libraries such as Arrow read in threads of their own. Those are counted too, unless the
        # program has other Python threads, whose reads could not be told from theirs.
        is_alone = _thread._count() == 0
        paths = ["/proc/thread-self/io", "/proc/self/io"] if is_alone else ["/proc/thread-self/io"]
        self._descriptors: list[int] = []
        with contextlib.suppress(OSError):
            for path in paths:
                self._descriptors.append(_open(path, os.O_RDONLY))
        self.counts_all_threads = len(self._descriptors) > 1
        self._own_bytes = self._own_reads = 0
        self._first = self._counts()

    def total(self) -> tuple[int, int]:
        """The bytes that this thread has read, and those that the others have read from files."""
        now = self._counts()
        own_bytes, own_reads, all_bytes, all_reads = map(int.__sub__, now, self._first)
        if not self.counts_all_threads:
            return own_bytes, 0
        return own_bytes, all_bytes - own_bytes - _BYTES_PER_WAKEUP * (all_reads - own_reads)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _counts(self) -> list[int]:
        """The bytes and the reads of each counter, without those of reading the counters."""
        counts: list[int] = []
        for descriptor in self._descriptors:
            text = _pread(descriptor, 512, 0)
            words = text.split(None, 6)
            counts += int(words[1]) - self._own_bytes, int(words[5]) - self._own_reads
            self._own_bytes += len(text)
            self._own_reads += 1
        return [*counts, 0, 0, 0, 0][:4]
