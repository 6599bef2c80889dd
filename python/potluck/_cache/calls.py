"""One call of a cached function: the lookup, the recheck, and the storing of a new result."""

import _thread
import contextlib
import functools
import importlib
import threading
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from potluck import _files
from potluck._cache import arguments, job, values
from potluck._cache.disk import HUGE_BYTES, Disk, Options
from potluck._cache.identity import Identity, confirm_all
from potluck._cache.job import Counters, Event, Uncacheable
from potluck._cache.observation import Call, Observation, files_of, settle_doubts
from potluck._cache.settings import Settings
from potluck._cache.storing import Result, Storing, WithEffects
from potluck._cache.turns import Turns
from potluck._fingerprint import report_dependence
from potluck._native import CacheEntry, FileStamp
from potluck._random import draws
from potluck._random.generators import Generators
from potluck._samples import unwritten
from potluck._samples.compare import Difference, differences
from potluck._support import interception, log, worker_info
from potluck.errors import InvalidArgument

# The user is told if a call that took this long cannot be stored.
_LONG_CALL_NANOSECONDS = 1_000_000_000
_AUGMENT_AFTERWARDS = "Cache the deterministic steps alone, and augment what they return"
_NOT_FOUND = object()
_NOTHING = contextlib.nullcontext()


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
    """How long the hits, apart from rechecks, took when they were first computed."""
    size_bytes: int
    limit_bytes: int


class Cache:
    """One process's state for one cached function. A forked child makes its own."""

    def __init__(self, names: tuple[str, str], options: Options, record: int) -> None:
        self.process = job.process
        self._name, self._has_version = names[0], options.version is not None
        self._counters = Counters(record)
        self._disk = Disk(names, options, self._counters)
        self._turns = Turns(self._disk)
        self._storing = Storing(self._name, self._disk, self._counters)
        self._watched_batch: object = None
        self._last_draws: draws.DrawWatch | None = None

    def call(
        self,
        identity: Identity,
        subject: Any,
        given: tuple[Any, ...],
        run: "functools.partial[Any]",
        batch: unwritten.Accepted | None = None,
    ) -> Any:
        """`subject` is the function, the dataset or the `MethodCall` that `run` calls. The
        arguments of `run` do not include a dataset or an instance, which its function is bound to.
        """
        self.process.join_trainer()
        # This call may run inside another cached call, or inside a shared worker's task. Those note
        # which files are read, and must not take the cache's own files for the user's.
        outer = _files.READERS.listeners()
        with _files.Unheard() if outer else _NOTHING:
            call = self._begin(identity, subject, given, run, outer, batch)
            if call and identity.reruns.are_due_before(call.digest):
                self._run_again(call)
                identity.reruns.forgive_debt()
                settings = self._settings_now(call)
                call = replace(call, settings=settings, unused_draws=None) if settings else None
            value = self._cached(call) if call else _NOT_FOUND
        if call and outer:
            settings = call.settings
            report_dependence(settings.whole, settings.counted_names, identity.config_reads)
        if value is _NOT_FOUND:
            self._counters.add(job.MISSES)
            return run()
        self._watched_batch = batch
        return value

    def stats(self) -> CacheStats:
        self.process.join_trainer()
        confirm_all()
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

    def _begin(
        self,
        identity: Identity,
        subject: Any,
        given: tuple[Any, ...],
        run: "functools.partial[Any]",
        outer: list[_files.Reads],
        batch: unwritten.Accepted | None,
    ) -> Call | None:
        # Between two rows of a batch, no code has run that could have changed the dataset.
        is_unchanged = batch is not None and batch is self._watched_batch
        draws = self._last_draws if is_unchanged else None
        self._watched_batch = self._last_draws = None
        try:
            digest, generators = arguments.digest(given)
            settings = identity.settings(subject, self._disk, digest, is_unchanged)
        except Uncacheable as cause:
            self._warn_uncached(cause)
            return None
        return Call(
            identity, subject, given, run, digest, generators, settings, outer, batch, draws
        )

    def _cached(self, call: Call) -> Any:
        """The result, or `_NOT_FOUND` if the function must be called without the cache."""
        checks = self._counters.under(call.settings.digest)
        if (events := checks.get(job.EVENTS)) & Event.RANDOM:
            self._refuse("its result changes with the seed")
        if events & Event.MISMATCH:
            return _NOT_FOUND
        key = call.key()
        # A row that follows a miss in its batch most likely misses too. It is looked up only after
        # it has been claimed, which saves one of two lookups.
        value = _NOT_FOUND if call.unused_draws else self._hit(call, self._disk.get(key), checks)
        if value is not _NOT_FOUND:
            return value
        is_claimed = self._turns.claim(key, lambda: self._before_waiting(call.identity))
        if self._turns.has_waited and not self._disk.get(key):
            # The other process may have left a note, and stored its result under another key.
            now = self._settings_now(call, looks_again=True)
            if now and now.digest != call.settings.digest:
                self._disk.release(key)
                call.settings, call.unused_draws = now, None
                return self._cached(call)
        return self._compute(call, key, checks, is_claimed)[0]

    def _compute(
        self, call: Call, key: bytes, checks: Counters, is_claimed: bool
    ) -> tuple[Any, bool]:
        """The result, and whether it was handed on to be stored. If not, the claim is released."""
        stored_key, value = None, _NOT_FOUND
        try:
            if not call.is_rerun:
                # Another process may have stored it while this one waited for the claim.
                if is_claimed or call.unused_draws:
                    value = self._hit(call, self._disk.get(key), checks)
                if value is not _NOT_FOUND:
                    return value, False
                self._counters.add(job.MISSES)
                self._disk.count(0, 1, 0)
            value, result = self._miss(call, key, checks)
            if result:
                value, stored_key = self._storing.store(result), result.key
            return value, stored_key == key
        finally:
            if is_claimed and stored_key != key and self.process is job.process:
                self._disk.release(key)

    def _before_waiting(self, identity: Identity) -> int:
        """Publishes this process's own entries, or two processes could wait for each other's.
        Returns how many nanoseconds the other process may take to do the same."""
        self._storing.store_postponed()
        identity.confirm()
        return 2 * identity.longest_delay() + self._storing.longest_delay()

    def _run_again(self, current: Call) -> None:
        """Computes and stores the calls that were too cheap for a check, as one batch. They take
        their function and settings from the script's current call."""
        identity, settings = current.identity, current.settings
        reruns = identity.reruns.take(settings.digest)
        if not identity.has_same_data(current.subject, settings):
            self._settings_now(current, looks_again=True)
            return
        # Putting the generators back would also take back the draws of other threads.
        may_undo = any(it.seeds_itself for it in reruns) or not _thread._count()
        undone = Generators(settings.generators, True).restored() if may_undo else _NOTHING
        # The script has not asked for these calls now, so an error only ends them.
        with undone, contextlib.suppress(Exception), unwritten.Accepted(None) as batch:
            model = replace(current, generators=[], outer=[], batch=batch, unused_draws=None)
            for it in reruns:
                run = functools.partial(current.run.func, *it.positional, **it.named)
                call = replace(
                    model, arguments=it.arguments, digest=it.digest, run=run, is_rerun=True
                )
                if not self._store_rerun(call):
                    break

    def _store_rerun(self, call: Call) -> bool:
        """Returns False if the result was not stored, since the next ones would not be either."""
        key = call.key()
        if not call.can_run_again() or self._disk.get(key) or self._disk.claim(key) is not None:
            return True
        checks = self._counters.under(call.settings.digest)
        return self._compute(call, key, checks, is_claimed=True)[1] and self._disk.is_admitting

    def _hit(self, call: Call, entry: CacheEntry | None, checks: Counters) -> Any:
        if entry is None:
            return _NOT_FOUND
        try:
            value = values.decode(entry.parts)
        except Exception:  # Its class has moved, or a library no longer reads it.
            return _NOT_FOUND
        effects = value if type(value) is WithEffects else None
        if effects and not self._repeat_imports(call, effects):
            return _NOT_FOUND
        may_recheck = not self._has_version and entry.size < HUGE_BYTES
        is_rechecked = may_recheck and job.is_checked(checks.add(job.HITS))
        if effects:
            value, generators = effects.value, None if is_rechecked else effects.generators
            if generators and not draws.replay(generators, call.all_generators()):
                return _NOT_FOUND
        self._counters.add(job.HITS)
        if worker_info.tally_number:
            Counters.of_tally(worker_info.tally_number).add(job.HITS)
        call.identity.costs.add_call(entry.compute_time)
        if is_rechecked:
            return self._recheck(call, value, entry.is_mapped, checks)
        self._counters.add(job.SAVED_NANOSECONDS, entry.compute_time)
        self._disk.count(1, 0, entry.compute_time)
        if call.outer:
            call.tell_outer(entry.files)
        return value

    def _repeat_imports(self, call: Call, effects: WithEffects) -> bool:
        """Imports the modules that the stored call imported. Returns whether the function then has
        the fingerprint that it had after that call."""
        if not effects.imports:
            return True
        try:
            for module in effects.imports:
                importlib.import_module(module)
            call.settings = call.identity.look_again(call.subject, self._disk)
        except Exception:
            return False
        return call.settings.digest == effects.settings_after

    def _recheck(self, call: Call, stored: Any, is_mapped: bool, checks: Counters) -> Any:
        self._counters.add(job.RECHECKS)
        self._disk.count(1, 0, 0)
        key, seen = call.key(), Observation(call, watches_configs=False)
        call.identity.kept_files.after_call(seen.reads)
        _, fresh = self._storing.through_pickle(seen.value)
        if not (found := _differences(fresh, stored)):
            return stored if is_mapped else fresh
        # A file or a setting that the cache does track may have changed just now.
        now = self._settings_now(call, looks_again=True)
        if now and now.digest == call.settings.digest and self._disk.get(key):
            self._disk.clear(key)
            checks.warn_once(
                Event.MISMATCH,
                f"{self._name} no longer gives its cached result ({found[0].path}: "
                f"{found[0].detail}). Its entries were dropped, and this job goes on without the "
                "cache. It depends on something that the cache cannot see, such as a server or the "
                "time. If it only repeats roughly, as on a GPU, give version=",
            )
        return fresh

    def _miss(self, call: Call, key: bytes, checks: Counters) -> tuple[Any, Result | None]:
        """The value, and what to store, if anything."""
        if call.batch:
            interception.keep_replacements()
            call.batch.call_at_end(interception.restore_originals)
        seen = Observation(call)
        if seen.config_reads and not self._count_config_reads(call, seen):
            return seen.value, None
        after = self._settings_now(call)
        if after and after.digest == call.settings.digest and not seen.random_source:
            first, seen = seen, settle_doubts(call, seen)
            after = after if seen is first else self._settings_now(call)
        call.identity.costs.add_call(seen.nanoseconds)
        has_changed = not after or after.digest != call.settings.digest
        has_made_generator = after and len(after.generators) > len(call.settings.generators)
        if after and (has_made_generator or (seen.draws.can_try_seeds() and not has_changed)):
            self._refuse_if_random(call, seen, after, checks)
        if seen.random_source:
            self._counters.warn_once(
                Event.DRAWS,
                f"a call of {self._name} is not cached, because it takes random numbers from "
                f"{seen.random_source}. {_AUGMENT_AFTERWARDS}, or give it a generator with a seed",
            )
        self._report_change(call, seen, after)
        if not has_changed:
            self._disk.explain_miss(key, call.settings.fingerprint.outline)
        files = self._files_to_remember(call, seen, has_changed)
        # Another worker may have found meanwhile that the function must not be cached.
        is_barred = seen.random_source or checks.get(job.EVENTS) & Event.MISMATCH
        if files is None or is_barred or not after or (has_changed and not seen.imports):
            return seen.value, None
        value, generators = seen.value, seen.draws.seeded_states()
        if call.batch and not (has_changed or generators or call.batch.seeds_each_row):
            self._last_draws = seen.draws
        if has_changed:
            value = WithEffects(value, generators, seen.imports, after.digest)
        elif generators:
            value = WithEffects(value, generators, [], b"")
        return seen.value, Result(call, call.key(), value, seen.nanoseconds, files)

    def _count_config_reads(self, call: Call, seen: Observation) -> bool:
        """Makes the entries that the call has read a part of the settings, for every job. Returns
        whether its result can be stored under those, which then become `call.settings`."""
        before = call.settings
        call.identity.count_config_reads(seen.config_reads, before, self._disk)
        after = self._settings_now(call)
        if not (after and before.has_observed_as_much(after)):
            call.tell_outer(None)
            return False
        call.settings = after
        return True

    def _files_to_remember(
        self, call: Call, seen: Observation, has_changed: bool
    ) -> list[FileStamp] | None:
        try:
            files = files_of(call, seen, self._disk, has_changed)
        except Uncacheable as cause:
            self._warn_uncached(cause)
            files = None
        call.tell_outer(files)
        return files

    def _settings_now(self, call: Call, looks_again: bool = False) -> Settings | None:
        look = call.identity.look_again if looks_again else call.identity.settings
        try:
            return look(call.subject, self._disk)
        except Uncacheable as cause:
            self._warn_uncached(cause)
            return None

    def _refuse_if_random(
        self, call: Call, seen: Observation, settings: Settings, checks: Counters
    ) -> None:
        """Raises if the result changes with the seed, since the user has then cached an
        augmentation by mistake."""
        # Seeding would disturb the draws of other threads.
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or not checks.is_first(Event.SEEDS_TRIED):
            return

        def differs() -> str | None:
            found = call.can_run_again() and _differences(seen.value, call.run())
            return f"{found[0].path}: {found[0].detail}" if found else None

        if difference := draws.depends_on_seed([*settings.generators, *call.generators], differs):
            for each in (checks, self._counters.under(settings.digest)):
                each.is_first(Event.RANDOM)
            self._refuse(f"its result changes with the seed ({difference})")

    def _report_change(self, call: Call, seen: Observation, after: Settings | None) -> None:
        try:
            call.identity.note_call(call.settings, after)
        except Uncacheable as cause:
            self._warn_uncached(cause)
        is_dear = seen.nanoseconds >= _LONG_CALL_NANOSECONDS and not seen.imports
        is_lost = is_dear and after and after.digest != call.settings.digest
        if after and is_lost and self._counters.is_first(Event.CHANGED_ITSELF):
            log.say(
                f"a long call of {self._name} is not stored, because it changed the function "
                f"({after.difference_from(call.settings)}). Load that before the first call"
            )

    def _warn_uncached(self, cause: object) -> None:
        self._counters.warn_once(Event.UNCACHEABLE, f"{self._name} is not cached: {cause}")

    def _refuse(self, cause: str) -> NoReturn:
        raise InvalidArgument(
            f"{self._name} is random: {cause}. A cache would freeze that augmentation. "
            + _AUGMENT_AFTERWARDS
        )


def _differences(ours: Any, theirs: Any) -> list[Difference]:
    return differences(unwritten.written(ours), unwritten.written(theirs), "result")
