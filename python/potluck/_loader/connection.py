"""A trainer's connection to one feed: its session with the hub, and the workers that it lends."""

import contextlib
import dataclasses
import logging
import os
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from potluck import _native
from potluck._random.seeding import mix
from potluck._servers import hub_script
from potluck._support.log import count, say
from potluck._support.messages import (
    Agreed,
    Change,
    Collation,
    CutOff,
    Event,
    FileChanged,
    HubReplaced,
    Joined,
    Mismatch,
    PassSettings,
    PendingTask,
    Profile,
    SeedAgreed,
    Sharing,
    WorkerDied,
)
from potluck._workers.pool import WorkerPool
from potluck._workers.recipe import Recipe, describe_some
from potluck._workers.setup import WorkerConfig
from potluck.errors import Internal

# How often a worker may die in a row before it has started.
_FALSE_STARTS = 8
_START_POLL_SECONDS = 0.05


@dataclass
class History:
    """How far a process has read in a feed, so that a new or resumed loader gets no row twice."""

    cursor: tuple[int, int] | None = None
    """The id of a hub, and how far the process has read in that hub's window."""
    passes: int = 0
    """How many passes have taken their seed from the feed."""
    has_had_company: bool = False
    agreements: dict[bytes, int] = field(default_factory=dict)
    """What spares a rebuilt loader a second admission, by its identity. It is not stored."""

    def advance(self, cursor: tuple[int, int] | None) -> None:
        if cursor and (not self.cursor or cursor[0] != self.cursor[0] or cursor > self.cursor):
            self.cursor = cursor


class Restart(Exception):
    """The pass must give up its open requests, and ask again for what it still lacks.

    By then the connection has done its own part: it is open, closed or resting.
    """

    def __init__(self, change: Change, why: str) -> None:
        self.change, self.why = change, why


class WorkerSetup(NamedTuple):
    """The workers that a trainer lends to its feed."""

    recipe: Recipe
    config: WorkerConfig
    pool: WorkerPool
    is_unchanged: Callable[[], bool] = lambda: True
    """Whether a new worker would have the fingerprint that the feed was joined with."""
    identity: bytes = b""
    """See `Shareable.identity`."""


class FeedConnection:
    """The session outlasts a pass and its workers, so that the feed and its window stay.

    A loader that shares nothing has one too, to a hub of its own. Its `sharing` is None.
    """

    def __init__(
        self,
        workers: WorkerSetup,
        profile: Profile,
        wants_origins: bool,
        sharing: Sharing | None = None,
        history: History | None = None,
        state: _native.SharingState | None = None,
    ) -> None:
        self.sharing, self.history = sharing, history or History()
        self.state = state or _native.SharingState()
        self.collation: Collation = "rows"
        self.config_reads = frozenset[str]()
        """What a worker has read of a config, although the fingerprint left it out."""
        self.has_found_change = False
        """Whether a changed file has kept its finite stream from sharing with other passes."""
        self.replaced_stuck = 0
        """Counts the workers that were killed for being stuck."""
        self._wants_origins, self._timeout = wants_origins, profile.timeout
        self._false_starts = self._counted = 0
        self._pools: list[WorkerPool] = []
        """The pool whose workers run, if there is one. The finalizer holds this list too."""
        self._config = workers.config
        profile = profile._replace(agreement=self.history.agreements.get(workers.identity))
        self.session = _native.Session(sharing, profile, hub_script.command(), self.history.cursor)
        self._leave = weakref.finalize(self, _leave, os.getpid(), self.session, self._pools)
        with self._closing_on(BaseException):
            while not (joined := self.session.next(None, True, 1.0)):
                pass
            self.handle(joined)
        self.start_workers(workers)

    @property
    def is_open(self) -> bool:
        return self._leave.alive

    def note(self, change: Change, why: str = "") -> None:
        """Move the life cycle on, and do what that requires. Raises `Restart` if the pass must.

        `sharing_state.rs` in potluck-hub decides. After "outdated", for example, the connection is
        closed, and the pass takes the fingerprint again and joins the feed that it names.
        """
        self.state, action = self.state.after(change, secrets.randbits(64))
        if action in ("leave", "rejoin"):
            self._leave()
        elif action in ("rest", "read here") and self.sharing and self.sharing.endpoint:
            # A Flight client has no workers of its own, so these serve it until the next pass.
            self.begin()
        elif action in ("rest", "read here"):
            self._end_workers()
        if action in ("ask again", "rejoin", "read here"):
            raise Restart(change, why)

    def close(self) -> None:
        self.note("closed")

    @contextlib.contextmanager
    def _closing_on(self, errors: type[BaseException]) -> Iterator[None]:
        try:
            yield
        except errors:
            self.close()
            raise

    def start_workers(self, workers: WorkerSetup) -> None:
        self._end_workers()
        self.passes_of_workers = 0
        self.recipe, self._config, self._pool, self.is_unchanged, self._identity = workers
        self._pools.append(self._pool)
        with self._closing_on(BaseException):
            # A trainer without workers has one helper process, which runs its dataset.
            for number in range(self._config.num_workers or 1):
                self._start_worker(number)
        self.note("workers started")

    def _end_workers(self) -> None:
        if self._pools:
            self.session.rest()
            self._pools.pop().end()

    def _start_worker(self, number: int) -> None:
        # An endless stream must not repeat itself in a worker's successor.
        seed = secrets.randbits(62) if self._config.is_endless else self._config.seed + number
        config = dataclasses.replace(self._config, number=number, seed=seed)
        self._pool.start(self.session, self.recipe, config)

    def has_had_company(self) -> bool:
        """True once the trainer has met another job, in this session or an earlier one."""
        self.history.has_had_company = self.history.has_had_company or self.session.has_had_company
        return self.history.has_had_company

    def first_draws(self) -> str:
        """Equal for two trainers if torch's workers would begin with the same random numbers."""
        with self._closing_on(Exception):
            while not (digest := self._pool.first_draws(0, _START_POLL_SECONDS)):
                self.handle(self.session.next(None, True, 0.001))
        return digest.hex()

    def agree_on_seed(self, own: int, generators: int, rank: int) -> int:
        """The seed of this pass for the same rank of every job, which is the first one proposed."""
        self.session.propose_seed(mix(self.history.passes, rank), generators, own)
        while not isinstance(event := self.session.next(None, True, 1.0), SeedAgreed):
            self.handle(event)
        return event.seed

    def begin(
        self,
        needs: Sequence[bytes] = (),
        own_order: bool = False,
        fuses: bool | None = None,
        checks_files: bool = False,
    ) -> None:
        """Tell the hub of a pass. `protocol.rs` in potluck-hub explains the arguments.

        With `fuses`, one task fetches and collates. That saves a copy, but leaves no rows for
        anybody else, so by default only a trainer that is alone does it.
        """
        has_workers = bool(self._config.num_workers)
        if fuses is None:
            is_alone = own_order and has_workers and not self._wants_origins
            is_alone = is_alone and not (self.sharing and self.sharing.endpoint)
            fuses = is_alone or not (self.sharing or self._config.is_endless)
        if self.recipe.collate_fn is None:
            self.collation = "rows"
        elif fuses:
            self.collation = "fused"
            if self.sharing:
                self.note("began fused")
        else:
            self.collation = "separate" if has_workers else "rows"
        self.session.begin(
            PassSettings(list(needs), self.collation, own_order, self._wants_origins, checks_files)
        )

    def handle(self, event: Event | None, can_replace: bool = True) -> None:
        """Deal with an event that is not about a batch."""
        sharing = self.sharing
        match event:
            case CutOff() if sharing:
                plan = (
                    "trying again" if sharing.lends_only else "using its own workers until it can"
                )
                feed = f"feed {sharing.name!r} at {sharing.endpoint}"
                say(f"this process cannot reach {feed} ({event.why}); {plan}", logging.WARNING)
            case HubReplaced():
                say("the feed's hub was lost; going on with a new one")
            case Joined() if sharing:
                say(self._greeting(sharing, event))
            case Agreed():
                self.history.agreements[self._identity] = event.agreement
            case Mismatch():
                self.history.agreements.clear()
                self.note(event)
            case FileChanged() if self._config.shares_stream:
                self.has_found_change = True
                say(f"{event.change}; this pass shares only with those that begin after it")
            case FileChanged():
                self.history.agreements.clear()
                say(f"{event.change}; going on with new workers")
                self.note("outdated")
            case PendingTask():
                is_due = 0 < self._timeout <= event.seconds + 1e-3
                self.report_stuck(event, can_replace and is_due, can_replace)
            case WorkerDied():
                with self._closing_on(Exception):
                    self._replace(event.number, can_replace)

    def awaited(self, task: PendingTask) -> str:
        keys = [self.recipe.codec.load_key(key) for key in task.keys]
        return describe_some(self.recipe.base_keys(keys))

    def stack(self, task: PendingTask) -> str:
        return "" if task.own_worker is None else f"\n{self._pool.stack(task.own_worker)}".rstrip()

    def report_stuck(self, task: PendingTask, replaces: bool, can_replace: bool = True) -> None:
        assert task.own_worker is not None
        line = f"worker {task.own_worker} (pid {task.worker_pid}) has been at {self.awaited(task)}"
        advice = "; timeout= would " + ("replace it" if can_replace else "make that an error")
        plan = "; replacing it" * replaces or advice * (not self._timeout)
        say(f"{line} for {task.seconds:.0f} s{plan}{self.stack(task)}", logging.WARNING)
        if replaces:
            self.replaced_stuck += 1
            self._pool.kill(task.own_worker)

    def _greeting(self, sharing: Sharing, hub: Joined) -> str:
        feed = f"feed {sharing.name!r} ({sharing.fingerprint.hex()[:8]}, order {sharing.order})"
        feed += f" at {sharing.endpoint}" if sharing.endpoint else ""
        if sharing.lends_only:
            return f"lending {count(self._config.num_workers, 'worker')} to {feed}"
        line = f"joined {feed}, with no other trainer yet"
        if hub.trainers and not self.session.has_had_company:
            line = f"joined {feed}, with {count(len(hub.trainers), 'other loader')} of this job "
            line += "and no other job yet"
        elif hub.trainers:
            pids = ", ".join(map(str, hub.trainers[:8])) + ", ..." * (len(hub.trainers) > 8)
            others, workers = (
                count(len(hub.trainers), "other trainer"),
                count(hub.workers, "worker"),
            )
            line = f"joined {feed}, sharing with {others} (pid {pids}) and {workers}"
        if hub.window_bytes != sharing.window_bytes:
            line += f"; the feed's window of {hub.window_bytes} bytes applies"
        return line

    def _replace(self, number: int, can_replace: bool) -> None:
        exit_reason, has_started = self._pool.reap(number)
        self._false_starts = 0 if has_started else self._false_starts + 1
        if self._false_starts >= _FALSE_STARTS * (self._config.num_workers or 1):
            raise Internal(f"workers keep dying before they have started: {exit_reason}")
        if not can_replace:
            raise Internal(f"{exit_reason}, and its part of the iterable dataset cannot be redone")
        say(f"{exit_reason}; starting another", logging.WARNING)
        if not self.is_unchanged():
            self.note("outdated")
        self._start_worker(number)

    def newly_prepared(self) -> int:
        """How many samples the whole feed has prepared since this was last asked."""
        if self.sharing:
            self.history.advance(self.session.cursor)
        before, self._counted = self._counted, self.session.prepared
        return self._counted - before


def _leave(pid: int, session: _native.Session, pools: list[WorkerPool]) -> None:
    if os.getpid() == pid:
        try:
            session.close()
        finally:
            for pool in pools:
                pool.end()
