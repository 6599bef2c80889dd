"""One call of a cached function: the lookup, the recheck, and the storing of a new result."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from potluck import _files, _native
from potluck._cache import arguments, job, randomness, values
from potluck._cache.disk import Disk, Options
from potluck._cache.identity import Identity
from potluck._cache.job import Counters, Event
from potluck._fingerprint import held_generators
from potluck._samples.compare import differences
from potluck.errors import InvalidArgument

# A job's first call that draws is run under this many seeds, so that a coin flip shows at once.
_FIRST_SEEDS = 12


@dataclass(frozen=True)
class CacheStats:
    """The calls of this process and its loaders' workers, and the state of the directory."""

    hits: int
    """Calls that found an entry."""
    misses: int
    """Calls that found none."""
    rechecks: int
    """Hits that were computed anyway, to compare."""
    saved_seconds: float
    """What the other hits once took to compute."""
    size_bytes: int
    limit_bytes: int


@dataclass(slots=True)
class _Call:
    identity: Identity
    subject: Any
    arguments: tuple[Any, ...]
    run: Callable[[], Any]
    key: bytes
    objects: list[Any]
    """The arguments that are not plain data, and so may hold generators."""
    checks: Counters
    """How far the job has checked the function with its present settings."""


class _Computed(NamedTuple):
    value: Any
    parts: list[values.Part] | None
    """None if the value must not be stored."""
    files: list[_native.FileStamp]
    nanoseconds: int


class Cache:
    """One process's state for one cached function. A forked child makes its own."""

    def __init__(self, name: str, options: Options, record: int) -> None:
        self.process = job.process
        self._name, self._is_vouched = name, options.version is not None
        self._counters = Counters(record)
        self._disk = Disk(name, options, self._counters)

    def call(
        self, identity: Identity, subject: Any, given: tuple[Any, ...], run: Callable[[], Any]
    ) -> Any:
        """`subject` is the function or dataset, or a method and its instance."""
        self.process.join_trainer()
        objects: list[Any] = []
        try:
            digest = identity.digest(subject, self._disk.remove)
            key = digest + arguments.digest(given, objects)
        except arguments.Uncacheable as cause:
            self._counters.warn_once(Event.OPAQUE, f"{self._name} is not cached: {cause}")
            return self._bypass(run)
        checks = self._counters.under(digest)
        if events := checks.get(job.EVENTS):
            if events & Event.RANDOM:
                self._refuse("its result changes with the seed")
            return self._bypass(run)
        call = _Call(identity, subject, given, run, key, objects, checks)
        entry = self._disk.get(key)
        if entry is None and self._disk.claim(key):
            try:
                # Another process may have stored it while this one waited for the claim.
                entry = self._disk.get(key)
                if entry is None:
                    return self._miss(call)
            finally:
                if self.process is job.process:
                    self._disk.release(key)
        return self._miss(call) if entry is None else self._hit(call, entry)

    def stats(self) -> CacheStats:
        self.process.join_trainer()
        size, limit = self._disk.size_and_limit()
        get = self._counters.get
        return CacheStats(
            hits=get(job.HITS),
            misses=get(job.MISSES),
            rechecks=get(job.RECHECKS),
            saved_seconds=get(job.SAVED_NANOSECONDS) / 1e9,
            size_bytes=size,
            limit_bytes=limit,
        )

    def _bypass(self, run: Callable[[], Any]) -> Any:
        self._counters.add(job.MISSES)
        return run()

    def _hit(self, call: _Call, entry: _native.CacheEntry) -> Any:
        try:
            value = values.decode(entry.parts)
        except Exception:  # Its class has moved, or a library no longer reads it.
            return self._miss(call)
        self._counters.add(job.HITS)
        if not self._is_vouched and job.is_checked(call.checks.add(job.HITS)):
            return self._recheck(call, value)
        self._counters.add(job.SAVED_NANOSECONDS, entry.compute_time)
        self._disk.count(1, 0, entry.compute_time)
        if _files.is_noting():
            _files.note_inner_call(entry.files)
        return value

    def _recheck(self, call: _Call, stored: Any) -> Any:
        self._counters.add(job.RECHECKS)
        self._disk.count(1, 0, 0)
        fresh = self._compute(call).value
        found = differences(fresh, stored, "result")
        if found and not self._is_outdated(call):
            self._disk.clear(call.key)
            call.checks.warn_once(
                Event.MISMATCH,
                f"{self._name} no longer gives its cached result ({found[0].path}: "
                f"{found[0].detail}). Its entries were dropped, and this job goes on without the "
                "cache. It depends on something that the cache cannot see, such as a file that "
                "compiled code opens, the time, or a random generator without a seed. If it only "
                "repeats roughly, as on a GPU, give version=",
            )
        return fresh

    def _is_outdated(self, call: _Call) -> bool:
        """Whether a file or a setting has changed that the cache does track."""
        call.identity.expire()
        try:
            digest = call.identity.digest(call.subject, self._disk.remove)
        except arguments.Uncacheable:
            return True
        return not call.key.startswith(digest) or self._disk.get(call.key) is None

    def _miss(self, call: _Call) -> Any:
        self._counters.add(job.MISSES)
        self._disk.count(0, 1, 0)
        value, parts, stamps, nanoseconds = self._compute(call)
        # Another worker may have found meanwhile that the function must not be cached.
        if parts is not None and not call.checks.get(job.EVENTS):
            self._disk.put(call.key, nanoseconds, stamps, parts)
            call.identity.note_stored(call.key)
        return value

    def _compute(self, call: _Call) -> _Computed:
        identity, subject = call.identity, call.subject
        # Outside the main thread, a change during the call may well be another thread's doing.
        is_main = threading.current_thread() is threading.main_thread()
        held = identity.generators(subject)
        if call.objects:
            held = [*held, *held_generators(call.objects)]
        draws = randomness.Draws(held)
        try:
            with _files.Reads(arguments.possible_paths(call.arguments)) as reads:
                began = time.perf_counter_ns()
                value = call.run()
                nanoseconds = time.perf_counter_ns() - began
            value, parts = self._through_pickle(value)
            # Restoring the generators makes a miss leave them as a hit does, so a seeded run
            # repeats whatever the cache holds.
            if draws.undo(restore=is_main) or identity.has_new_generators(subject, held):
                self._check_seeds(call, value)
        finally:
            has_changed = identity.accept_changes(subject) if is_main else identity.has_changed()
        stamps = [*reads.stamps(), *identity.loaded_files(reads.unnamed(), has_changed)]
        _files.note_inner_call(stamps)
        is_sound = reads.is_reliable and (is_main or not has_changed)
        return _Computed(value, parts if is_sound else None, stamps, nanoseconds)

    def _through_pickle(self, value: Any) -> tuple[Any, list[values.Part] | None]:
        """The caller of a miss gets what the caller of a hit would: a writable copy."""
        try:
            parts = values.encode(value)
            return values.decode_copy(parts), parts
        except arguments.Uncacheable as error:
            cause = str(error)
        except Exception as error:
            cause = f"it cannot be pickled ({type(error).__name__}: {error!s:.200})"
        message = f"a result of {self._name} is not cached, because {cause}"
        self._counters.warn_once(Event.UNSTORABLE, message)
        return value, None

    def _check_seeds(self, call: _Call, value: Any) -> None:
        number = call.checks.add(job.DRAWING_CALLS)
        last = number + _FIRST_SEEDS - 1
        if not job.is_checked(last):
            return
        seeds = range(last if number else 0, last + 1)
        found = randomness.seed_dependence(
            lambda: self._through_pickle(call.run())[0], value, [call.subject, *call.objects], seeds
        )
        if found:
            call.checks.is_first(Event.RANDOM)
            self._disk.clear(call.key)
            self._refuse(f"its result changes with the seed ({found.path}: {found.detail})")

    def _refuse(self, cause: str) -> NoReturn:
        raise InvalidArgument(
            f"{self._name} is random: {cause}. A cache would freeze that augmentation. "
            "Cache the deterministic steps alone, and augment what they return"
        )
