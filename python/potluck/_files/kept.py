"""The files that earlier calls may have loaded into memory, on which later calls then depend.

The fingerprint sees most such memory by its value, but not that inside a library or a worker. So a
call is taken to use what an earlier one read, if it reads fewer files with that suffix than that
one did. A vocabulary that is read on first use then counts for every call, and each sample's own
image counts for that sample alone.
"""

import collections

from potluck._files.reads import Reads
from potluck._native import FileStamp

_MAX_PER_GROUP = 16


def suffix_of(path: bytes) -> bytes:
    _, dot, suffix = path.rpartition(b".")
    return b"" if b"/" in suffix or not dot else suffix


class KeptFiles:
    def __init__(self) -> None:
        # A group is a suffix, and how many files with it the calls have read.
        self._groups: dict[tuple[bytes, int], dict[bytes, FileStamp]] = {}
        self._overflowing: set[tuple[bytes, int]] = set()
        self.start_ups = 0
        """How often compiled code has read something in one call only, which it may have kept."""

    def after_call(self, reads: Reads) -> tuple[list[FileStamp], bool]:
        """Notes a call's files. Returns the earlier ones that count for it, and whether that is all
        of them."""
        # A later call that uses a file which an argument names has that argument too.
        read = [
            (it, suffix_of(path)) for it in reads.stamps() if (path := it.path) not in reads.named
        ]
        counts: dict[bytes, int] = collections.defaultdict(int)
        for _, suffix in read:
            counts[suffix] += 1
        used = [group for group in list(self._groups) if group[1] > counts[group[0]]]
        earlier = [stamp for group in used for stamp in list(self._groups[group].values())]
        for stamp, suffix in read:
            group = suffix, counts[suffix]
            files = self._groups.setdefault(group, {})
            if len(files) < _MAX_PER_GROUP or stamp.path in files:
                files[stamp.path] = stamp
            else:
                self._overflowing.add(group)
        return earlier, self._overflowing.isdisjoint(used)
