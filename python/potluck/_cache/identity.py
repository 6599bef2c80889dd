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
from potluck._cache.bookkeeping import Costs, Epoch, Pending
from potluck._cache.disk import Disk, Note, Written
from potluck._cache.job import Uncacheable
from potluck._cache.reruns import CALLS_PER_CHECK, Reruns
from potluck._cache.settings import Settings
from potluck._fingerprint import ConfigReads, Fingerprint, Tables, fingerprint
from potluck._objects.trace import Trace, Versioned
from potluck._samples.unwritten import Accepted
from potluck._support import interception

# A function that changes this often in a row is not just setting itself up.
_MAX_CHANGES_IN_A_ROW = 32
_TOO_DEAR = (
    "checking its data for changes takes longer than computing its results. Cache a function that "
    "takes what it needs as arguments, such as one path"
)


class Inheritance(NamedTuple):
    """What a copy of the function in another process needs to know."""

    readable: bytes | None
    """The fingerprint, if it was not opaque. Spawning a worker moves tensors to shared memory,
    which makes them opaque there. If the worker finds this same digest, it ignores that."""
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
        self._pending: Pending | None = None
        self._epoch, self.costs, self.reruns = Epoch(), Costs(), Reruns()

    def settings(
        self, subject: object, disk: Disk, call: bytes | None = None, is_unchanged: bool = False
    ) -> Settings:
        """The settings as they are now. `call` is the digest of the arguments, if any.
        `is_unchanged` says that no code of the user's has run since the last quick look."""
        if self._process is not job.process:
            self._begin_in_this_process()
        if self._refusal or self.costs.are_too_high:
            raise Uncacheable(self._refusal or _TOO_DEAR)
        settings, epoch = self._settings, self._epoch
        is_watched = is_unchanged or (settings and settings.is_fully_watched)
        is_next_epoch = (not is_watched and epoch.has_new_iterator()) or call in epoch.calls
        is_due = self._is_outdated or is_next_epoch
        if not settings or is_due or (not is_unchanged and settings.may_have_changed()):
            if is_next_epoch:
                epoch.calls.clear()
            settings = self.look_again(subject, disk)
        if call and not settings.is_fully_watched:
            epoch.calls.add(call)
        found = settings.fingerprint
        if found.opaque and found.digest != self._readable:
            advice = "" if self._version else "give version= to vouch for it, or "
            raise Uncacheable(
                f"{found.opaque}. To cache it, {advice}give its holder a __potluck_fingerprint__ "
                "method that returns what decides the results"
            )
        return settings

    def look_again(self, subject: object, disk: Disk) -> Settings:
        """Takes the fingerprint, and publishes or drops the entries that wait for it."""
        if self._is_outdated:
            # An earlier trial in this process may hold entries that this one is about to want.
            confirm_all(but=self)
        with self._lock:
            before, began = self._settings, time.thread_time_ns()
            unconfirmed, self._pending = self._pending.entries if self._pending else [], None
            self._is_outdated = True
            try:
                settings = self._settings = self._measure(subject, disk, before)
                self._is_outdated = False
            finally:
                is_same = not self._is_outdated and before and before.digest == settings.digest
                is_same = is_same and before and (not unconfirmed or before.has_same_folders())
                for entry in unconfirmed:
                    entry.publish() if is_same else entry.drop()
                self.costs.last_fingerprint = time.thread_time_ns() - began
                self.costs.add_check(self.costs.last_fingerprint)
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
            pending = self._pending = self._pending or Pending(*held)
            pending.entries.append(entry)
            pending.nanoseconds += entry.nanoseconds
            pending.unchecked_nanoseconds += entry.nanoseconds
            self._epoch.calls.add(call)
            # Other processes may be waiting, so a long batch is checked on the way too.
            enough = CALLS_PER_CHECK * self.reruns.check_nanoseconds
            is_due = pending.unchecked_nanoseconds >= enough
            if entry.is_huge:
                self.confirm()
            elif batch and not is_due:
                batch.call_at_end(self._check)
            else:
                self._check()
            if entry.is_pending:
                entry.hold_claim(len(pending.entries))
                _confirm_at_exit(self)

    def has_same_data(self, subject: object, settings: Settings) -> bool:
        """Checks all that the fingerprint covers, apart from files."""
        is_same, nanoseconds = settings.check_data(lambda it: self._fingerprint(subject, it))
        self.reruns.note_check(nanoseconds)
        self.costs.add_check(nanoseconds)
        return is_same

    def _check(self) -> None:
        """Publishes or drops the new entries, or leaves them to wait for a look at the files."""
        with self._lock, _files.Unheard():
            pending, settings = self._pending, self._settings
            if not pending or not settings or self._process is not job.process:
                return
            pending.unchecked_nanoseconds = 0
            if not self.has_same_data(pending.subject, settings):
                self.confirm()
            elif settings.watches_all_files:
                self._pending, self._drops_in_a_row = None, 0
                for entry in pending.entries:
                    entry.publish()
            elif pending.nanoseconds >= self.longest_delay():
                self.confirm()

    def may_change_itself(self) -> bool:
        """Whether the data was found changed after the latest calls."""
        return self._drops_in_a_row > 0

    def longest_delay(self) -> int:
        """How many nanoseconds of calls an entry may have to wait for until it is published."""
        return CALLS_PER_CHECK * self.costs.last_fingerprint

    def confirm(self) -> None:
        if (pending := self._pending) and self._process is job.process:
            with contextlib.suppress(Uncacheable), _files.Unheard():
                self.look_again(pending.subject, pending.disk)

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
