"""Runs a cached function, and finds out what its result depends on besides its settings."""

import contextlib
import functools
import os
import sys
import time
from dataclasses import dataclass
from typing import Any

from potluck import _files
from potluck._cache import arguments, held_files
from potluck._cache.disk import Disk, Note
from potluck._cache.identity import Identity
from potluck._cache.job import Uncacheable
from potluck._cache.settings import Settings
from potluck._fingerprint import ConfigWatch
from potluck._native import FileStamp, stamp_file
from potluck._objects.origins import is_library
from potluck._random.draws import DrawWatch
from potluck._samples.unwritten import Accepted

# A library may read system files on its first use, which looks like reading data unseen. Up to this
# many such calls in a process are run again, to see whether the reads recur.
_MAX_START_UPS = 4


@dataclass(slots=True)
class Call:
    identity: Identity
    subject: Any
    arguments: tuple[Any, ...]
    run: "functools.partial[Any]"
    digest: bytes
    """The digest of the arguments."""
    generators: list[Any]
    """The random generators that the arguments hold."""
    settings: Settings
    outer: list[_files.Reads]
    """Where the enclosing cached calls, and a shared worker's task, note their files."""
    batch: Accepted | None
    """The worker's batch that this call is a row of, if no code of the user's sees the result."""
    unused_draws: DrawWatch | None
    """The watch of the batch's previous row, if that row missed and drew nothing."""
    is_rerun: bool = False

    def key(self) -> bytes:
        return self.settings.digest + self.digest + self.settings.rows(self.arguments[0])

    def tell_outer(self, files: list[FileStamp] | None) -> None:
        """Passes this call's files on to the enclosing calls, which depend on them even if this one
        hits. None means that the files are unknown."""
        for reads in self.outer:
            reads.note_inner_call(files or ())
            reads.has_unseen_inner_reads |= files is None or bool(self.settings.named)

    def all_generators(self) -> list[Any]:
        return [*self.settings.generators, *self.generators]

    def can_run_again(self) -> bool:
        """False if the function has changed its arguments in place."""
        return arguments.digest(self.arguments)[0] == self.digest


class Observation:
    """One run of the function."""

    def __init__(self, call: Call, watches_configs: bool = True) -> None:
        _start_libraries("torch" in sys.modules, "cv2" in sys.modules)
        self.reads = _files.Reads(_files.paths_in(call.arguments))
        if call.settings.expects_unseen_reads or call.settings.files.has_unknown_library:
            began = time.thread_time_ns()
            with contextlib.suppress(Uncacheable):
                for path in _in_named_folders(self.reads):
                    self.reads.note(path, is_listed=True, is_counted=True)
            # If every call names one large folder, this would take time in the square of its size.
            call.identity.costs.add_check(time.thread_time_ns() - began)
        unused, call.unused_draws = call.unused_draws, None
        watched = call.all_generators(), call.settings.aliases
        self.draws = unused if unused and unused.is_for(*watched) else DrawWatch(*watched)
        # Finding these takes long, once for each `Settings`, if the function holds many texts.
        began = time.perf_counter_ns()
        paths = call.settings.files.first_named_files
        call.identity.costs.add_check(time.perf_counter_ns() - began)
        # A file must be stamped before it is read, but whether these count shows only afterwards.
        self.named_files = [stamp_file(path) for path in paths]
        modules = len(sys.modules)
        configs = ConfigWatch(call.settings.fingerprint.configs if watches_configs else [])
        with call.settings.files.noting(self.reads, counts_bytes=True), self.draws:
            began = time.perf_counter_ns()
            self.value = configs.run(call.run)
            self.nanoseconds = time.perf_counter_ns() - began
        self.config_reads = frozenset(configs.reads)
        self.imports = [] if len(sys.modules) == modules else list(sys.modules)[modules:]
        self.imports = [name for name in self.imports if not is_library(name)]
        """The user's modules that it has imported."""
        self.has_new_generators = self.draws.generators.lacks_some()
        self.random_source = self.draws.source()
        if call.settings.holds_random_source:
            self.random_source = self.random_source or "a function that it holds"
        self.has_unseen_reads = call.settings.files.has_unseen_reads(self.reads)


@functools.cache
def _start_libraries(has_torch: bool, has_opencv: bool) -> None:
    """torch and OpenCV read /proc on first use. That must not happen during a watched call."""
    if has_torch:
        sys.modules["torch"].backends.cpu.get_cpu_capability()
    if has_opencv:
        sys.modules["cv2"].getNumThreads()


def settle_doubts(call: Call, seen: Observation) -> Observation:
    """Runs the call again if the first run may have been a library's start, and not typical."""
    kept = call.identity.kept_files
    is_new = seen.has_unseen_reads and not call.settings.expects_unseen_reads
    may_be_start = is_new and kept.start_ups < _MAX_START_UPS
    if not (may_be_start or seen.has_new_generators) or not call.can_run_again():
        return seen
    kept.start_ups += is_new
    time.sleep(_files.TICK_NANOSECONDS / 1e9)
    return Observation(call)


def files_of(
    call: Call, seen: Observation, disk: Disk, has_changed: bool
) -> list[FileStamp] | None:
    """The files that an entry must remember, or None if one may have changed during the call.

    If the function turns out to read files unseen, that changes `call.settings`.
    """
    reads, kept = seen.reads, call.identity.kept_files
    stamps = reads.stamps()
    earlier, has_all = kept.after_call(reads)
    if has_changed and seen.has_unseen_reads and not call.settings.expects_unseen_reads:
        # The call has read something unseen and has changed the function, so it has probably loaded
        # a file into memory. The next call shows whether such reads recur.
        kept.start_ups += 1
        return None
    may_keep_unseen = call.settings.files.has_hidden_memory and (kept.start_ups or not has_all)
    may_read_unseen = seen.has_unseen_reads or call.settings.files.has_unknown_library
    if (may_read_unseen or may_keep_unseen) and not _count_named_files(call, reads, disk):
        return None
    more = _in_named_folders(reads) if may_read_unseen else []
    has_file = any(stamp.kind == "file" for stamp in stamps)
    if seen.has_unseen_reads:
        if not (call.settings.named or more or (reads.has_run_program and has_file)):
            raise Uncacheable(
                "compiled code or another program reads files that the cache cannot name. "
                "Open each file with Python's open() and hand the library its bytes, or let the "
                "function read their folder's path from an attribute or a global"
            )
    elif not (has_all or call.settings.named) and (may_keep_unseen or may_read_unseen):
        raise Uncacheable(
            "it keeps many files in memory, and the cache cannot name them. Cache the function "
            "that reads one file instead"
        )
    elif kept.start_ups or not has_file or reads.handles or call.settings.files.open_files:
        # No read shows if a file is mapped, is kept in memory, or is read beside an open handle. So
        # the first files that the function's strings name count too.
        if None in seen.named_files:
            return None
        earlier += [it for it in seen.named_files if it and it.path not in reads.written]
    later = held_files.stamp_all(set(more) - _listed(stamps), is_listed=True) if more else []
    is_sound = reads.is_reliable and not (
        seen.has_new_generators or any(map(reads.may_be_new, later))
    )
    return [*stamps, *earlier, *later] if is_sound else None


def _count_named_files(call: Call, reads: _files.Reads, disk: Disk) -> bool:
    """Makes all files that the function's strings name a part of its settings, for every job.
    Returns whether they are as the call found them."""
    if call.settings.expects_unseen_reads:
        return True
    written = set(map(os.path.realpath, reads.written))
    disk.put_note(Note.UNSEEN_READS, call.settings.fingerprint.digest, written)
    before, call.settings = call.settings, call.identity.look_again(call.subject, disk)
    is_same = before.fingerprint == call.settings.fingerprint
    return is_same and not any(map(reads.may_be_new, call.settings.named))


def _in_named_folders(reads: _files.Reads) -> list[bytes]:
    """The files under the folders that the arguments name, and the folders that they lie in."""
    folders = [it.path for it in reads.stamps() if it.path in reads.named and "folder" in it.kind]
    files = held_files.files_under(folders)
    return [*files, *{*folders, *map(os.path.dirname, files)}]


def _listed(stamps: list[FileStamp]) -> set[bytes]:
    return {stamp.path for stamp in stamps if stamp.kind != "folder"}
