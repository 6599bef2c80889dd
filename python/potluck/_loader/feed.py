"""A trainer's place in one feed: its session with the hub, and the workers that it lends."""

import dataclasses
import logging
import os
import secrets
import socket
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from potluck import _hub, _native
from potluck._log import count, say
from potluck._seeding import Seeder
from potluck._workers.child import Badge
from potluck._workers.crew import Crew
from potluck._workers.probe import Proof
from potluck._workers.recipe import Recipe
from potluck._workers.tasks import Tasks
from potluck.errors import Internal, PotluckError

# How often a worker may die in a row before it has started.
_FALSE_STARTS = 8


@dataclass(frozen=True)
class Sharing:
    name: str
    order: str
    fingerprint: bytes
    window_bytes: int
    parts: list[tuple[str, str]]
    """Names and digests of what is in the fingerprint, for `potluck doctor`."""
    samples: int | None
    endpoint: _native.Endpoint | None
    proof: Proof | None
    lends_only: bool = False


@dataclass
class History:
    """What a process has read from a feed, and a rebuilt or resumed loader must not."""

    cursor: tuple[int, int] | None = None
    """A hub, and a place in its window."""
    passes: int = 0

    def advance(self, cursor: tuple[int, int] | None, passes: int) -> None:
        if cursor and (not self.cursor or cursor[0] != self.cursor[0] or cursor > self.cursor):
            self.cursor = cursor
        self.passes = max(self.passes, passes)


_histories: dict[tuple[str, str, bytes, str], History] = {}
os.register_at_fork(after_in_child=_histories.clear)


class DatasetChanged(Exception):
    """A new worker would not have the fingerprint that the feed was joined with."""


class Feed:
    def __init__(
        self,
        recipe: Recipe,
        badge: Badge,
        crew: Crew,
        sharing: Sharing | None,
        is_unchanged: Callable[[], bool],
        resumed: History | None = None,
    ) -> None:
        self.recipe, self.sharing = recipe, sharing
        self.user: object = None
        """The pass that is reading. A feed serves one at a time."""
        self._badge, self._crew, self._is_unchanged = badge, crew, is_unchanged
        self._event: tuple[Any, ...] | None = None
        self._false_starts = 0
        self._counted = 0
        self._standby: tuple[_native.Worker, Tasks, Seeder] | None = None

        self._is_cut_off = False
        self.history = History()
        if sharing:
            key = sharing.name, sharing.order, sharing.fingerprint, str(sharing.endpoint)
            self.history = _histories.setdefault(key, self.history)
        if resumed:
            self.history.advance(self.history.cursor or resumed.cursor, resumed.passes)
        self.passes = self.history.passes
        self.session = _native.Session(sharing, _hub.command(), self.history.cursor)
        self.close = weakref.finalize(self, _leave, os.getpid(), self.session, crew)
        try:
            self.hub_id = self._join()
            if sharing and not badge.num_workers:
                self._stand_by()
        except BaseException:
            self.close()
            raise

    def _join(self) -> int:
        while not (event := self.session.next(None, True, 1.0, None)):
            pass
        if event[0] == "cut off":
            self._report_cut_off(event[1])
            return secrets.randbits(64)
        _, hub_id, window_bytes, company, workers = event
        if self.sharing:
            say(self._greeting(self.sharing, window_bytes, company, workers))
        return int(hub_id)

    def _greeting(
        self, sharing: Sharing, window_bytes: int, company: list[int], workers: int
    ) -> str:
        feed = f"feed {sharing.name!r} ({sharing.fingerprint.hex()[:8]}, order {sharing.order})"
        feed += f" at {sharing.endpoint}" if sharing.endpoint else ""
        if sharing.lends_only:
            return f"lending {count(self._badge.num_workers, 'worker')} to {feed}"
        if company:
            pids = ", ".join(map(str, company[:8])) + ", ..." * (len(company) > 8)
            others = count(len(company), "other trainer")
            line = (
                f"joined {feed}, sharing with {others} (pid {pids}) and {count(workers, 'worker')}"
            )
        else:
            line = f"joined {feed}, with no other trainer yet"
        if window_bytes != sharing.window_bytes:
            line += f"; the first trainer's window of {window_bytes} bytes applies"
        if namesakes := self.session.namesakes():
            others = count(namesakes, "other feed")
            line += (
                f"; not sharing with {others} of this name, whose dataset, code or order differs"
            )
        return line

    def _report_cut_off(self, why: str) -> None:
        assert self.sharing
        self._is_cut_off = True
        plan = "trying again" if self.sharing.lends_only else "using its own workers until it can"
        feed = f"feed {self.sharing.name!r} at {self.sharing.endpoint}"
        say(f"this process cannot reach {feed} ({why}); {plan}", logging.WARNING)

    def start_workers(self) -> None:
        for number in range(self._badge.num_workers):
            self._start_worker(number)

    def _start_worker(self, number: int) -> None:
        # An endless stream must not repeat itself in a worker's successor.
        seed = secrets.randbits(62) if self._badge.is_endless else self._badge.seed + number
        badge = dataclasses.replace(self._badge, number=number, seed=seed)
        self._crew.start(self.session, self.recipe, badge)

    def _stand_by(self) -> None:
        near, far = socket.socketpair()
        with near, far:
            link, seeder = _native.Worker(far.fileno()), Seeder(self.recipe.dataset)
            self._standby = link, Tasks(self.recipe, seeder, link, False), seeder
            self.session.lend(0, os.getpid(), near.fileno(), True, 0)

    def begin(self, needs: list[bytes], collation: str) -> None:
        self._event = self._event if self._event and self._event[0] == "died" else None
        self.session.begin(needs, collation, not self.recipe.seeds_each_sample)

    def next(self, batch: int | None, in_order: bool, timeout: float) -> tuple[Any, ...] | None:
        """The next event about a batch or a dead worker, or None if there is none yet."""
        link = self._standby and self._standby[0]
        try:
            # Kept here, in case Ctrl-C interrupts a task and the user then goes on.
            self._event = self._event or self.session.next(batch, in_order, timeout, link)
        except PotluckError:
            self.close()
            raise
        if self._standby:
            # Also when the batch has come: others may be waiting for these samples.
            link, tasks, seeder = self._standby
            while (task := link.next(wait=False)) and task != ("dismissed",):
                with seeder.preserved():
                    seeder.seed(secrets.randbits(64))
                    tasks.do(task)
        event, self._event = self._event, None
        match event:
            case "cut off", why:
                self._report_cut_off(why)
            case "joined", _, window_bytes, company, workers if self._is_cut_off and self.sharing:
                self._is_cut_off = False
                say(self._greeting(self.sharing, window_bytes, company, workers))
            case "joined", *_:
                say("the feed's hub was lost; going on with a new one")
            case _:
                return event
        return None

    def bury(self, number: int) -> str:
        """Reap a dead worker and say what happened. Raises if another would die too."""
        obituary, has_started = self._crew.bury(number)
        self._false_starts = 0 if has_started else self._false_starts + 1
        if self._false_starts >= _FALSE_STARTS * self._badge.num_workers:
            raise Internal(f"workers keep dying before they have started: {obituary}")
        return obituary

    def replace(self, number: int) -> None:
        if not self._is_unchanged():
            raise DatasetChanged
        self._start_worker(number)

    def newly_prepared(self) -> int:
        """How many samples the whole feed has prepared since this was last asked."""
        before, self._counted = self._counted, self.session.prepared
        return self._counted - before


def _leave(pid: int, session: _native.Session, crew: Crew) -> None:
    if os.getpid() == pid:
        try:
            session.close()
        finally:
            crew.end()
