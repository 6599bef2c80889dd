"""Connects a loader to the right feed before each pass, and keeps the connection between passes."""

import dataclasses
import os
import weakref

from potluck._fingerprint import Fingerprint, first_difference
from potluck._loader.connection import FeedConnection, History, Restart, WorkerSetup
from potluck._loader.notices import Notices
from potluck._loader.plan import Plan
from potluck._loader.shareable import Pipeline, Shareable
from potluck._loader.sources import source_of
from potluck._native import SharingState
from potluck._support.messages import Listing, Mismatch, Profile, Sharing
from potluck._workers.pool import Processes, WorkerPool
from potluck._workers.probe import Probe
from potluck._workers.setup import WorkerConfig
from potluck._workers.trial import Findings
from potluck.errors import InvalidArgument

# A finished loader stays in its feed, but a framework may keep any number of finished loaders.
_MAX_RESTING = 4

_histories: dict[tuple[str, str, bytes, str], History] = {}
_resting: list[weakref.ref[FeedConnection]] = []
"""The connections of this process that are between two passes. The first has rested longest."""
os.register_at_fork(after_in_child=_histories.clear)
os.register_at_fork(after_in_child=_resting.clear)


class Membership:
    def __init__(self) -> None:
        self.history = History()
        """The history in the last feed, or the one in a loaded state."""
        self.notices = Notices()
        self.sample_seconds = 0.0
        """How long a sample took the probe."""
        self._is_resumed = False
        self._connections = weakref.WeakKeyDictionary[FeedConnection, object]()
        """Each connection, with all that its hub was told. Only the same pass can use it again."""
        self._resting: FeedConnection | None = None
        self._pipeline = Pipeline()
        self._judged: Shareable | str | None = None
        self._state = SharingState()
        """The state from which the next connection begins. It names the group to join."""

    def resume(self, history: History) -> None:
        self._close_resting()
        self.history, self._is_resumed = history, True

    def open_connections(self) -> list[FeedConnection]:
        return [connection for connection in list(self._connections) if connection.is_open]

    def close(self) -> None:
        for connection in self.open_connections():
            connection.close()

    def release(self, connection: FeedConnection) -> None:
        """End the workers of a pass. A shared feed is kept, with its window."""
        self._pipeline.config_reads |= connection.config_reads
        connection.note("pass ended" if connection.sharing and connection.is_open else "closed")
        if not connection.state.is_resting:
            return
        self._close_resting()
        self._resting = connection
        held = [it for ref in _resting if (it := ref()) and it is not connection]
        held = [*(it for it in held if it.state.is_resting), connection]
        _resting[:] = map(weakref.ref, held[-_MAX_RESTING:])
        for oldest in held[:-_MAX_RESTING]:
            oldest.close()

    def _close_resting(self) -> None:
        if self._resting:
            self._resting.close()
        self._resting = None

    def connect(self, plan: Plan, config: WorkerConfig) -> FeedConnection | None:
        """A connection whose workers have the dataset as it is now, or None to read in-process."""
        connection = None
        if plan.share:
            # The probe's process is reaped last, since it takes a while to end.
            with self._pipeline.probe(plan) as probe:
                connection = self._connect_shared(plan, config, probe)
        if not connection:
            self._close_resting()
        if not connection and (plan.workers.count or plan.replay):
            recipe = plan.recipe(is_shared=False)
            profile = Profile(seeds_together=recipe.seeds_together, timeout=plan.workers.timeout)
            cannot_share = bool(plan.share or source_of(plan).why_not_shared(plan))
            profile = profile._replace(cannot_share=cannot_share)
            workers = WorkerSetup(recipe, config, _pool(plan, None))
            connection = FeedConnection(workers, profile, bool(plan.record))
            self._connections[connection] = None
        return connection

    def _connect_shared(
        self, plan: Plan, config: WorkerConfig, probe: Probe
    ) -> FeedConnection | None:
        own, shareable = self._pipeline.judge(plan, probe)
        if shareable is not self._judged:
            self._judged, self._state = shareable, SharingState()
        if isinstance(shareable, str):
            self.notices.refused(plan, shareable)
            return None
        self.sample_seconds = shareable.findings.seconds
        sharing = shareable.sharing(plan, self._state.group)
        if self._state.group not in SharingState.numbered_groups():
            # Nobody else can find this feed, so it need not be on another host.
            sharing = sharing._replace(endpoint=None)
        if plan.is_finite_stream:
            if sharing.endpoint:
                self.notices.stays_on_host()
            sharing = sharing._replace(endpoint=None)
            config = dataclasses.replace(config, shares_stream=True)
        workers = self._workers(plan, config, shareable, own)
        purpose = _feed_key(sharing), sharing.job, rows_read(plan), plan.workers.timeout
        connection = self._resting
        if connection and connection.is_open and self._connections[connection] == purpose:
            self._resting = None
            connection.start_workers(workers)
            return connection
        self._close_resting()
        try:
            connection = self._join(plan, workers, shareable, sharing)
        except InvalidArgument as error:
            if sharing.endpoint:
                raise
            self.notices.refused(plan, str(error))
            return None
        self._connections[connection] = purpose
        return connection

    def note_restart(self, plan: Plan, connection: FeedConnection, restart: Restart) -> None:
        """Tell the user why a pass restarts, and remember where the audit has sent the loader."""
        self._pipeline.config_reads |= connection.config_reads
        if isinstance(restart.change, Mismatch):
            self._state = connection.state
            self.notices.mismatched(plan, restart.change, connection.recipe.codec)
        elif connection.state.is_resting:
            self.notices.reads_here(plan, restart.why)

    def lend(self, plan: Plan, listing: Listing) -> FeedConnection:
        """Lend the plan's workers to a feed, and ask it for nothing."""
        self._pipeline = Pipeline.like(listing)
        with self._pipeline.probe(plan) as probe:
            own, shareable = self._pipeline.judge(plan, probe)
        if isinstance(shareable, str):
            raise InvalidArgument(shareable)
        feeds = [shareable.sharing(plan, group) for group in SharingState.numbered_groups()]
        for sharing in feeds:
            if sharing.fingerprint == listing.fingerprint:
                config = source_of(plan).worker_config(plan, 0)
                workers = self._workers(plan, config, shareable, own)
                return self._join(plan, workers, shareable, sharing._replace(lends_only=True))
        difference = first_difference(dict(feeds[0].parts), dict(listing.parts))
        raise InvalidArgument(f"the fingerprint here differs, in {difference}")

    def _workers(
        self, plan: Plan, config: WorkerConfig, shareable: Shareable, own: Fingerprint
    ) -> WorkerSetup:
        pool, pipeline = _pool(plan, None if plan.vouched else shareable.findings), self._pipeline
        recipe, digest = pipeline.recipe(plan, own, shareable), own.digest
        return WorkerSetup(
            recipe,
            config,
            pool,
            lambda: pipeline.fingerprint(plan).digest == digest,
            shareable.identity,
        )

    def _join(
        self, plan: Plan, workers: WorkerSetup, shareable: Shareable, sharing: Sharing
    ) -> FeedConnection:
        history = _histories.setdefault(_feed_key(sharing), History())
        if self._is_resumed:
            history.cursor = history.cursor or self.history.cursor
            history.passes = max(history.passes, self.history.passes)
        history.has_had_company |= self.history.has_had_company
        self.history, self._is_resumed = history, False
        profile = shareable.profile(plan)
        return FeedConnection(workers, profile, bool(plan.record), sharing, history, self._state)


def rows_read(plan: Plan) -> object:
    """Which rows a trainer tells a hub that it reads. If they change, it has to join again."""
    source, indices = source_of(plan), plan.index_map and plan.index_map.digest
    return (source, source.feed_parts(plan), indices) if plan.share else source


def _feed_key(sharing: Sharing) -> tuple[str, str, bytes, str]:
    return sharing.name, sharing.order, sharing.fingerprint, str(sharing.endpoint)


def _pool(plan: Plan, findings: Findings | None) -> WorkerPool:
    if plan.workers.executor == "ray":
        from potluck._ray.pool import Actors

        return Actors(findings)
    return Processes(plan.workers.context)
