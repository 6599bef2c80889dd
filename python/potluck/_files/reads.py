"""The files that one call has opened, listed or tested for, and whether it has read any others."""

import _thread
import io
import os
import threading
import time
from collections.abc import Iterable

from potluck._files.named import NOT_DATA
from potluck._native import FileStamp, read_counts, stamp_file

# A file's date may be this far behind the clock.
TICK_NANOSECONDS = 10_000_000
RAW_READS = ("read", "readall", "readinto")


class Reads:
    """`readers.Noting` fills this in."""

    def __init__(self, named: Iterable[tuple[bytes, bool]] = ()) -> None:
        """`named` has possible paths, each with whether it counts even if it names no file."""
        self.is_reliable = True
        """False if a file is so new that a change to it might not show."""
        self.has_run_program = False
        self.has_unseen_inner_reads = False
        """Whether a cached function that it calls reads files which cannot be noted one by one."""
        self.handles: set[bytes | None] = set()
        """The noted files that compiled code has open, of which it may read any amount."""
        self.named: set[bytes] = set()
        self.written: set[bytes] = set()
        self.is_counting = self._counts_others = False
        self.counted_files: list[io.FileIO] = []
        self._stamps: dict[bytes, FileStamp] = {}
        self._finished: list[FileStamp] | None = None
        self._created: set[bytes] = set()
        self._counted: set[bytes] = set()
        self._thread = threading.get_ident()
        # The bytes that were read and that are not explained, in this thread and in others.
        self._own_bytes = self._other_bytes = 0
        self._pauses = 0
        for path, looks_like_one in named:
            stamp = self._stamp(path)
            if stamp and (stamp.kind != "absent" or looks_like_one):
                self._stamps[path] = stamp
                self.named.add(path)
        self._began = time.time_ns()

    def stamps(self) -> list[FileStamp]:
        """The call's own output, such as a log or a temporary file, is left out."""
        if self._finished is not None:
            return self._finished
        return [stamp for stamp in list(self._stamps.values()) if not self._is_output(stamp)]

    def unseen_bytes(self) -> int:
        """How much was read that the noted files do not explain.

        A noted file whose reads were not counted may have been read once by compiled code.
        """
        unread = (it for it in self.stamps() if it.kind == "file" and it.path not in self._counted)
        read = self._own_bytes + max(0, self._other_bytes)
        return max(0, read - sum(stamp.state[0] for stamp in unread))

    def note(self, path: bytes, *, is_listed: bool = False, is_counted: bool = False) -> None:
        """Call this before the file is used. `is_counted` says that its reads will be explained."""
        if is_counted:
            self._counted.add(path)
        known = self._stamps.get(path)
        is_new = known is None or (is_listed and known.kind == "folder")
        if is_new and path not in self._created and (stamp := self._stamp(path, is_listed)):
            self._stamps[path] = stamp

    def note_output(self, path: bytes, *, is_created: bool) -> None:
        self.written.add(path)
        if is_created:
            self._created.add(path)

    def note_inner_call(self, stamps: Iterable[FileStamp]) -> None:
        """A function that calls a cached one depends on that one's files, even when it hits."""
        for stamp in stamps:
            self._stamps.setdefault(stamp.path, stamp)
            self._counted.add(stamp.path)

    def may_be_new(self, stamp: FileStamp) -> bool:
        """Whether the file may have been changed since the call began."""
        return stamp.state[3] >= self._began - TICK_NANOSECONDS

    def covers(self, path: bytes) -> bool:
        """Whether what is read there is accounted for. That from a device or a pipe is not."""
        stamp = self._stamps.get(path)
        is_file = stamp is not None and stamp.kind == "file"
        return is_file or path in self._created or path.startswith(NOT_DATA)

    def explain(self, count: int) -> None:
        """Says that this thread has read so many bytes from a file that is covered."""
        if self._pauses:
            return
        if self._thread == threading.get_ident():
            self._own_bytes -= count
        else:
            self._other_bytes -= count

    def start_counting(self) -> None:
        # Libraries such as Arrow read in threads of their own. Those are counted too, unless the
        # program has other Python threads, whose reads could not be told from theirs.
        self.is_counting, self._counts_others = True, _thread._count() == 0
        self._add_total(-1)

    def pause_counting(self) -> None:
        self._pauses += 1
        if self._pauses == 1:
            self._add_total(1)

    def resume_counting(self) -> None:
        self._pauses -= 1
        if self._pauses == 0:
            self._add_total(-1)

    def finish(self) -> None:
        self.pause_counting()
        self.is_counting = False
        self._finished = self.stamps()
        while self.counted_files:
            attributes = vars(self.counted_files.pop())
            for name in (*RAW_READS, "fileno"):
                attributes.pop(name, None)

    def _add_total(self, sign: int) -> None:
        if self.is_counting:
            own, other = read_counts(self._counts_others)
            self._own_bytes += sign * own
            self._other_bytes += sign * other

    def _is_output(self, stamp: FileStamp) -> bool:
        if stamp.path in self.named and stamp.path in self.written:
            return stamp.path not in self._counted
        # A file that came and went during the call was made by a program or by compiled code.
        return self.may_be_new(stamp) and not os.path.lexists(stamp.path)

    def _stamp(self, path: bytes, is_listed: bool = False) -> FileStamp | None:
        if path.startswith(NOT_DATA):
            return None
        stamp = stamp_file(path, is_listed)
        self.is_reliable &= stamp is not None
        return stamp
