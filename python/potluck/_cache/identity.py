"""Keeps a cached function's settings up to date, and decides when others may see its new entries.

The fingerprint alone says whether the function has changed, whoever changed it. Each call takes a
quick look first. For a small function that look covers everything, so nothing more is needed. For a
large one the fingerprint is taken again before a call is repeated, which is once an epoch. Its new
entries need two more things before they are published:

- a *check* of all its data before the script runs again, since the script could undo an edit;
- a *confirmation* of its files, if the quick look covers only some. That can come later, since
  the times of files and folders show even an edit that was undone.
"""

import _thread
import contextlib
import multiprocessing.util
import os
import threading
import time
import weakref
from typing import NamedTuple, NoReturn

from potluck import _files
from potluck._cache import job
from potluck._cache.disk import Disk, Note, Written
from potluck._cache.job import Uncacheable
from potluck._cache.reruns import CALLS_PER_CHECK, Reruns
from potluck._cache.settings import Settings
from potluck._fingerprint import ConfigReads, Fingerprint, Tables, fingerprint
from potluck._frameworks.callers import reading_iterator
from potluck._objects.trace import Trace, Versioned
from potluck._samples.unwritten import Accepted
from potluck._support import interception

# Fingerprints may cost this much, or as much as some of them, beyond what the calls are worth.
_ALLOWED_NANOSECONDS = 10_000_000_000
_ALLOWED_FINGERPRINTS = 16
# A function that changes this often in a row is not just setting itself up.
_MAX_CHANGES_IN_A_ROW = 32


class Inheritance(NamedTuple):
    """What a copy of the function in another process needs to know."""

    readable: bytes | None
    """The fingerprint, if it was not opaque. Spawning a worker moves tensors to shared memory,
    where the fingerprint calls them opaque. A worker that finds this digest knows better."""
    kept_files: _files.KeptFiles
    config_reads: ConfigReads


class Identity:
    def __init__(self, name: str, version: object, inheritance: Inheritance | None = None) -> None:
        self._name, self._version = name, version
        inheritance = inheritance or Inheritance(None, _files.KeptFiles(), frozenset())
        self._readable, self.kept_files, self.config_reads = inheritance
        # These count the latest calls that changed the function, and the failed confirmations.
        self._changes_in_a_row = self._drops_in_a_row = 0
        self._refusal: str | None = None
        """Why the cache has given up on the function."""
        self._settings: Settings | None = None
        self._begin_in_this_process()

    def __del__(self) -> None:
        self.confirm()

    def _begin_in_this_process(self) -> None:
        self._process, self._lock, self._tables = job.process, threading.RLock(), Tables()
        self._is_outdated = True
        self._asked: set[bytes] = set()
        self._iterators = weakref.WeakSet[object]()
        self._unconfirmed: list[Written] = []
        # The function and its store are held only while they are needed to confirm entries.
        self._held: tuple[object, Disk] | None = None
        self._fingerprint_nanoseconds = self._balance = self._largest_cost = 0
        self._unchecked_nanoseconds = self._unconfirmed_nanoseconds = 0
        self.reruns = Reruns()

    def settings(
        self, subject: object, disk: Disk, call: bytes | None = None, is_unchanged: bool = False
    ) -> Settings:
        """The settings as they are now. `call` is the digest of the arguments, if any.
        `is_unchanged` spares the quick look."""
        if self._process is not job.process:
            self._begin_in_this_process()
        if self._refusal:
            raise Uncacheable(self._refusal)
        settings = self._settings
        is_next_epoch = (not is_unchanged and self._is_new_pass()) or call in self._asked
        is_due = self._is_outdated or is_next_epoch
        if not settings or is_due or (not is_unchanged and settings.may_have_changed()):
            if is_next_epoch:
                self._asked.clear()
            settings = self.look_again(subject, disk)
        if call and not settings.is_fully_watched:
            self._asked.add(call)
        found = settings.fingerprint
        if found.opaque and found.digest != self._readable:
            advice = "" if self._version else "give version= to vouch for it, or "
            raise Uncacheable(
                f"{found.opaque}. To cache it, {advice}give its holder a __potluck_fingerprint__ "
                "method that returns what decides the results"
            )
        return settings

    def _is_new_pass(self) -> bool:
        """A pass may begin with calls that are new to this process, as on one of many ranks."""
        if self._settings and self._settings.is_fully_watched:
            return False
        if (iterator := reading_iterator()) is None or iterator in self._iterators:
            return False
        self._iterators.add(iterator)
        return True

    def look_again(self, subject: object, disk: Disk) -> Settings:
        """Takes the fingerprint, and publishes or drops the entries that wait for it."""
        if self._is_outdated:
            # They may be the entries of an earlier trial in this process.
            confirm_all(but=self)
        with self._lock:
            before, began = self._settings, time.thread_time_ns()
            unconfirmed, self._unconfirmed, self._held = self._unconfirmed, [], None
            self._is_outdated = True
            try:
                settings = self._settings = self._measure(subject, disk, before)
                self._is_outdated = False
            finally:
                is_same = not self._is_outdated and before and before.digest == settings.digest
                is_same = is_same and before and (not unconfirmed or before.has_same_folders())
                for entry in unconfirmed:
                    entry.publish() if is_same else entry.drop()
                self._fingerprint_nanoseconds = time.thread_time_ns() - began
                self._unchecked_nanoseconds = self._unconfirmed_nanoseconds = 0
                self.note_cost(self._fingerprint_nanoseconds)
            if before and unconfirmed:
                self._drops_in_a_row = 0 if is_same else self._drops_in_a_row + 1
                if self._drops_in_a_row >= _MAX_CHANGES_IN_A_ROW:
                    self._give_up_on_changes(before, settings)
            return settings

    def count_config_reads(self, reads: ConfigReads, settings: Settings, disk: Disk) -> None:
        """A call has read entries that `settings` leave out. From now on they count in all jobs."""
        disk.put_note(Note.CONFIG_READS, settings.fingerprint.digest, list(map(os.fsencode, reads)))
        self.config_reads |= reads
        self._is_outdated = True

    def note_call(self, before: Settings, after: Settings | None) -> None:
        """Raises `Uncacheable` if too many calls in a row have changed the settings."""
        has_changed = after and after.digest != before.digest
        self._changes_in_a_row = self._changes_in_a_row + 1 if has_changed else 0
        if after and self._changes_in_a_row >= _MAX_CHANGES_IN_A_ROW:
            self._give_up_on_changes(before, after)

    def _give_up_on_changes(self, before: Settings, after: Settings) -> NoReturn:
        self._refusal = (
            f"it changes all the time ({after.difference_from(before)}). Keep that state "
            "elsewhere, or leave it out with a __potluck_fingerprint__ method that returns what "
            "decides the results"
        )
        raise Uncacheable(self._refusal)

    def add(
        self,
        entry: Written,
        settings: Settings,
        held: tuple[object, Disk],
        call: bytes,
        batch: Accepted | None,
    ) -> None:
        """`settings` are those of the entry's key. The quick look has just seen no change."""
        with self._lock:
            if not self._settings or self._settings.digest != settings.digest:
                return entry.drop()
            if self._settings.is_fully_watched:
                return entry.publish()
            self._unconfirmed.append(entry)
            self._asked.add(call)
            self._held = held
            self._unchecked_nanoseconds += entry.nanoseconds
            self._unconfirmed_nanoseconds += entry.nanoseconds
            # Other processes may be waiting, so a long batch is checked on the way too.
            is_due = self._unchecked_nanoseconds >= CALLS_PER_CHECK * self.reruns.check_nanoseconds
            if entry.is_huge:
                self.confirm()
            elif batch and not is_due:
                batch.call_at_end(self._check)
            else:
                self._check()
            if entry.is_pending:
                entry.hold_claim(len(self._unconfirmed))
                _confirm_at_exit(self)

    def has_same_data(self, subject: object, settings: Settings) -> bool:
        """Checks all that the fingerprint covers, apart from files."""
        is_same, nanoseconds = settings.check_data(lambda it: self._fingerprint(subject, it))
        self.reruns.note_check(nanoseconds)
        self.note_cost(nanoseconds)
        return is_same

    def _check(self) -> None:
        """Publishes or drops the new entries, or leaves them to wait for a look at the files."""
        with self._lock, _files.Unheard():
            held, settings = self._held, self._settings
            if not held or not settings or self._process is not job.process:
                return
            self._unchecked_nanoseconds = 0
            if not self.has_same_data(held[0], settings):
                self.confirm()
            elif settings.watches_all_files:
                checked, self._unconfirmed, self._held = self._unconfirmed, [], None
                self._drops_in_a_row = 0
                for entry in checked:
                    entry.publish()
            elif self._unconfirmed_nanoseconds >= self.longest_delay():
                self.confirm()

    def may_change_itself(self) -> bool:
        """Whether the data was found changed after the latest calls."""
        return self._drops_in_a_row > 0

    def longest_delay(self) -> int:
        """How many nanoseconds of calls an entry may have to wait for until it is published."""
        return CALLS_PER_CHECK * self._fingerprint_nanoseconds

    def confirm(self) -> None:
        if (held := self._held) and self._process is job.process:
            with contextlib.suppress(Uncacheable), _files.Unheard():
                self.look_again(*held)

    def note_worth(self, nanoseconds: int) -> None:
        """Counts what a call takes to compute against what the fingerprints cost."""
        self._balance += nanoseconds

    def inheritance(self, subject: object) -> Inheritance:
        self.confirm()
        found = self._fingerprint(subject, None)
        is_readable = not found.opaque or found.digest == self._readable
        return Inheritance(
            found.digest if is_readable else None, self.kept_files, self.config_reads
        )

    def _fingerprint(self, subject: object, trace: Trace | None) -> Fingerprint:
        interception.restore_originals()
        root = Versioned(self._version, subject) if self._version else subject
        return fingerprint(
            root, self._name, self._tables, config_reads=self.config_reads, trace=trace
        )

    def _measure(self, subject: object, disk: Disk, before: Settings | None) -> Settings:
        found = self._fingerprint(subject, trace := Trace())
        while found.configs and (noted := disk.get_note(Note.CONFIG_READS, found.digest)):
            if (reads := frozenset(map(os.fsdecode, noted))) <= self.config_reads:
                break
            self.config_reads |= reads
            found = self._fingerprint(subject, trace := Trace())
        unseen_reads = disk.get_note(Note.UNSEEN_READS, found.digest)
        if before and before.is_like(found, trace, unseen_reads):
            return before
        settings = Settings(found, trace, unseen_reads)
        # Another thread may have made a change after the fingerprint and before the watch.
        if settings.is_fully_watched and _thread._count():
            settings.is_fully_watched = self._fingerprint(subject, None) == found
        if before and (path := settings.file_changed_while_open(before)):
            self._refusal = (
                f"{path!r} has changed while the function held it open, so what it reads may be "
                "old or new. Open the file again, and wrap the function anew"
            )
            raise Uncacheable(self._refusal)
        return settings

    def note_cost(self, nanoseconds: int) -> None:
        """Counts one look at all of the function's data, or at the folders of a call."""
        self._balance -= nanoseconds
        self._largest_cost = max(self._largest_cost, nanoseconds)
        if -self._balance > max(_ALLOWED_NANOSECONDS, _ALLOWED_FINGERPRINTS * self._largest_cost):
            self._refusal = self._refusal or (
                "checking its data for changes takes longer than computing its results. Cache a "
                "function that takes what it needs as arguments, such as one path"
            )


_waiting = weakref.WeakSet[Identity]()
_process_with_exit_handler: object = None


def confirm_all(but: Identity | None = None) -> None:
    for identity in list(_waiting):
        if identity is not but:
            _waiting.discard(identity)
            identity.confirm()


def _confirm_at_exit(identity: Identity) -> None:
    global _process_with_exit_handler
    _waiting.add(identity)
    if _process_with_exit_handler is not job.process:
        _process_with_exit_handler = job.process
        # Unlike `atexit`, this also runs at the end of a loader's worker.
        multiprocessing.util.Finalize(None, confirm_all, exitpriority=0)


os.register_at_fork(before=confirm_all)
