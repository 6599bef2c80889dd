"""The part of a key that comes from the function: its code and its settings, as they are now."""

import threading
import time
from collections.abc import Callable
from typing import Any

from potluck._cache import job
from potluck._cache.arguments import Uncacheable
from potluck._cache.vouching import data_of
from potluck._fingerprint import Fingerprint, fingerprint, held_generators
from potluck._native import FileStamp, Watch, digest_bytes
from potluck._watch import Reach

# The fingerprint is taken again when that adds at most one part in this many to a process's time.
_REST_PER_FINGERPRINT = 100
_MAX_LOADED_FILES = 64


class Identity:
    """Keeps a function's digest up to date.

    Every call checks a watch on the state near the function, and now and then the whole
    fingerprint is taken again. A change from outside gives a new digest. One that the function
    makes itself while it runs, such as opening a file or counting its calls, does not.
    """

    def __init__(
        self, name: str, vouched_as: tuple[str, str] | None, readable: bytes | None = None
    ) -> None:
        """`vouched_as` is the function's full name and its version, if the user gave one.
        `readable` is what `readable_digest` returned in the process that sent the function."""
        self._name, self._vouched_as, self._readable = name, vouched_as, readable
        self._process = job.process
        self._watch: Watch | None = None
        self._next_look = 0.0
        self._digest = b""
        self._opaque: str | None = None
        # The fingerprint of the latest state that is known to go with `_digest`.
        self._seen: Fingerprint | None = None
        self._stored_since_look: list[bytes] = []
        self._has_changed_itself = False
        self._has_run = False
        self._generators: list[Any] | None = None
        self._loaded: list[FileStamp] = []
        self._perhaps_loaded: list[FileStamp] = []
        self._last_call_changed = False
        self._fingerprinting_threads: set[int] = set()

    def digest(self, subject: object, discard: Callable[[bytes], None] | None = None) -> bytes:
        """`discard` is given the keys of entries that may have been stored under an old digest."""
        if self._watch is None or self._watch.has_changed():
            self._look(subject, is_own_change=False)
        elif self._process is not job.process:
            self._look(subject, self._has_changed_itself)
        elif discard and time.monotonic() >= self._next_look:
            digest, stored = self._digest, self._stored_since_look
            self._look(subject, self._has_changed_itself)
            # The watch has missed a change, which may have come before any of these were computed.
            for key in stored if self._digest != digest else ():
                discard(key)
        if self._opaque:
            raise Uncacheable(f"{self._opaque}. Give version= to vouch for it")
        return self._digest

    def readable_digest(self, subject: object) -> bytes | None:
        """The fingerprint, if it is not opaque here.

        Spawning a worker moves tensors to shared memory, where the fingerprint calls them opaque.
        A worker that finds this very digest knows that they are not.
        """
        if self._vouched_as:
            return None
        found = self._fingerprint(subject)
        return found.digest if not found.opaque or found.digest == self._readable else None

    def stand_in(self, subject: object) -> object:
        """What counts for the function in the fingerprint of something that holds it."""
        if not self._vouched_as:
            return subject
        # The function's own data may lead back to it.
        is_circular = threading.get_ident() in self._fingerprinting_threads
        return self._vouched_as if is_circular else self.digest(subject)

    def expire(self) -> None:
        """Make the next `digest` take the whole fingerprint."""
        self._next_look = 0.0

    def note_stored(self, key: bytes) -> None:
        self._stored_since_look.append(key)

    def has_changed(self) -> bool:
        return self._watch is None or self._watch.has_changed()

    def accept_changes(self, subject: object) -> bool:
        """Call this when the function has just run. Returns whether it changed its state."""
        has_changed = self.has_changed()
        if not self._has_run:
            # A first call imports, opens and loads, which can reach beyond what is watched.
            self._has_run = True
            self._look(subject, is_own_change=True)
        elif has_changed and self._watch:
            self._watch = self._watch.renewed()
            self._has_changed_itself = True
        return has_changed

    def generators(self, subject: object) -> list[Any]:
        if self._generators is None:
            self._generators = held_generators(subject)
        return self._generators

    def has_new_generators(self, subject: object, known: list[Any]) -> bool:
        """Whether the first call, which has just ended, made a generator that it keeps."""
        if self._has_run or not self.has_changed():
            return False
        return not set(map(id, known)).issuperset(map(id, held_generators(subject)))

    def loaded_files(self, read: list[FileStamp], has_changed: bool) -> list[FileStamp]:
        """The files that earlier calls loaded into memory, on which this call may depend.

        A call that changes the function's state may have kept what it `read`, as with a vocabulary
        that is loaded on first use. But if the next call changes it too, it is taken for a counter.
        """
        if self._perhaps_loaded and not has_changed:
            self._loaded = [*self._loaded, *self._perhaps_loaded][:_MAX_LOADED_FILES]
        self._perhaps_loaded = read if has_changed and not self._last_call_changed else []
        self._last_call_changed = has_changed
        return self._loaded

    def _fingerprint(self, subject: object) -> Fingerprint:
        if not self._vouched_as:
            # The rechecks are the audit, so a held config counts only by the entries that are read.
            return fingerprint(subject, self._name, audited=True)
        self._fingerprinting_threads.add(threading.get_ident())
        try:
            return fingerprint((self._vouched_as, data_of(subject)), self._name)
        finally:
            self._fingerprinting_threads.discard(threading.get_ident())

    def _look(self, subject: object, is_own_change: bool) -> None:
        began = time.thread_time()
        # The watch is made first, so that it sees a change that comes during the fingerprint.
        new_watch = Reach(subject).watch
        found = self._fingerprint(subject)
        if found != self._seen and not is_own_change:
            self._digest = digest_bytes(self._name.encode(errors="replace") + found.digest)
            is_trusted = self._vouched_as or found.digest == self._readable
            self._opaque = None if is_trusted else found.opaque
            self._has_run = False
        if found != self._seen or self.has_changed():
            self._generators = None
        self._seen, self._watch, self._process = found, new_watch, job.process
        self._has_changed_itself, self._stored_since_look = False, []
        self._next_look = time.monotonic() + (time.thread_time() - began) * _REST_PER_FINGERPRINT
