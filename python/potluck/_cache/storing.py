"""Turns the result of a miss into an entry."""

import time
from typing import Any, NamedTuple

from potluck import _files
from potluck._cache import values
from potluck._cache.disk import HUGE_BYTES, Disk, Written
from potluck._cache.job import Counters, Event, Uncacheable
from potluck._cache.observation import Call
from potluck._cache.reruns import Rerun
from potluck._fingerprint import ConfigWatch
from potluck._native import FileStamp
from potluck._random.draws import SeededStates
from potluck._samples import monai, unwritten
from potluck.errors import PotluckError

# After a miss, a result of this size is mapped from its new entry. A smaller one is copied.
_MIN_REMAPPED_BYTES = 4 << 20
# Other processes may be waiting for the images that are postponed, so there are only this many.
_MAX_POSTPONED = 64
# Images are computed and then written in groups of this size, which fit the CPU's cache.
_STORED_TOGETHER = 8


class WithEffects(NamedTuple):
    """A result whose call did something else too, which a hit must repeat."""

    value: Any
    generators: SeededStates | None
    imports: list[str]
    settings_after: bytes
    """The digest of the function's settings once those modules are imported."""


class Result(NamedTuple):
    call: Call
    key: bytes
    value: Any
    nanoseconds: int
    files: list[FileStamp]


class Storing:
    """The caller has claimed each result's key. The claim is released here, or once the entry is
    published."""

    def __init__(self, name: str, disk: Disk, counters: Counters) -> None:
        self._name, self._disk, self._counters = name, disk, counters
        self._postponed: list[Result] = []
        self._has_postponed = False

    def store(self, result: Result) -> Any:
        """Returns what the caller of a hit would get, which is its own to change."""
        if unwritten.image_of(result.value) and type(result.value[1]) is int:
            # Nobody can change such a result, so it needs no copy and can be stored later.
            if result.call.batch:
                self._postpone(result, result.call.batch)
            else:
                self._put_images([result])
            return result.value
        call = result.call
        # A result may hold a config, which is then read as the result is pickled.
        with ConfigWatch(call.settings.fingerprint.configs) as watch:
            parts, own = self.through_pickle(result.value)
        if watch.reads:
            call.identity.count_config_reads(frozenset(watch.reads), call.settings, self._disk)
        written = self._put(result, None if watch.reads else parts)
        if parts and _is_large(parts):
            entry = self._disk.get(result.key) if written and not written.is_pending else None
            own = values.decode(entry.parts) if entry else values.decode_copy(parts)
        return own.value if type(own) is WithEffects else own

    def store_postponed(self) -> None:
        results, self._postponed = self._postponed, []
        with _files.Unheard():
            for first in range(0, len(results), _STORED_TOGETHER):
                self._put_images(results[first : first + _STORED_TOGETHER])

    def longest_delay(self) -> int:
        """How many nanoseconds another process may take to store what it has postponed."""
        return 2 * _MAX_POSTPONED * self._disk.compute_nanoseconds if self._has_postponed else 0

    def through_pickle(self, value: Any) -> tuple[list[values.Part] | None, Any]:
        """Returns the entry's parts, and the value as a hit would give it. If it is large, that
        value still shares its memory with the original."""
        try:
            monai.forget_transform_ids(value)
            parts = values.encode(value)
            return parts, values.decode(parts) if _is_large(parts) else values.decode_copy(parts)
        except Uncacheable as error:
            cause = str(error)
        except Exception as error:
            cause = f"it cannot be pickled ({type(error).__name__}: {error!s:.200})"
        message = f"a result of {self._name} is not cached, because {cause}"
        self._counters.warn_once(Event.UNSTORABLE, message)
        return None, value

    def _postpone(self, result: Result, batch: unwritten.Accepted) -> None:
        """Stores the image later, together with others. Computing its pixels now would push the
        code for the next call out of the CPU's cache."""
        self._has_postponed = True
        batch.call_at_end(self.store_postponed)
        self._postponed.append(result)
        if len(self._postponed) >= _MAX_POSTPONED:
            self.store_postponed()

    def _put_images(self, results: list[Result]) -> None:
        for result, nanoseconds in [(it, _work_out(it.value[0])) for it in results]:
            parts = None if nanoseconds is None else values.encode(result.value)
            result.call.identity.costs.add_call(nanoseconds or 0)
            self._put(result, parts, nanoseconds or 0)

    def _put(
        self, result: Result, parts: list[values.Part] | None, more_nanoseconds: int = 0
    ) -> Written | None:
        call, key, value, nanoseconds, files = result
        has_imported = type(value) is WithEffects and value.imports
        outline = None if has_imported else call.settings.fingerprint.outline
        nanoseconds += more_nanoseconds
        written = None
        if parts and not self._leave_for_rerun(result, parts, nanoseconds):
            written = self._disk.put(key, outline, nanoseconds, files, parts)
        if not written:
            self._disk.release(key)
        elif has_imported:
            # A hit checks the settings against those that were found after the call.
            written.publish()
        else:
            held = call.subject, self._disk
            call.identity.add(written, call.settings, held, call.digest, call.batch)
        return written

    def _leave_for_rerun(self, result: Result, parts: list[values.Part], nanoseconds: int) -> bool:
        """Leaves a call that is too quick for a check of its own to be run again (see `reruns.py`).
        Returns whether it did, in which case this result must not be stored."""
        call, reruns = result.call, result.call.identity.reruns
        effects = result.value if type(result.value) is WithEffects else None
        if (
            call.is_rerun
            or call.settings.is_fully_watched
            or not self._disk.is_admitting
            or sum(map(len, parts)) >= HUGE_BYTES
            or reruns.pays_for_check(nanoseconds)
            or not _is_repeatable(call, effects)
        ):
            return False
        given = call.arguments, call.run.args, call.run.keywords
        reruns.add(Rerun(call.settings.digest, call.digest, *given, bool(effects)), nanoseconds)
        return True


def _is_repeatable(call: Call, effects: WithEffects | None) -> bool:
    """Whether a second run would leave nothing behind that the script could notice."""
    if effects and (effects.imports or (effects.generators and effects.generators.opencv_calls)):
        return False
    return not (call.generators or call.identity.may_change_itself()) and call.can_run_again()


def _work_out(image: unwritten.Unwritten) -> int | None:
    """How long the pixels took. None if they fail, as they will again for whoever uses them."""
    began = time.perf_counter_ns()
    try:
        image.work_out()
    except PotluckError:
        return None
    return time.perf_counter_ns() - began


def _is_large(parts: list[values.Part]) -> bool:
    return sum(map(len, parts)) >= _MIN_REMAPPED_BYTES
