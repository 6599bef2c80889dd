"""What the loaders over one dataset have done, for the last lines of `potluck run`."""

from collections.abc import Callable

from potluck import _native
from potluck._loader.notices import Notices
from potluck._loader.plan import Plan, Workers
from potluck._loader.stats import Stats


class Tally:
    """It outlives the loaders, so it holds neither them nor their dataset."""

    of: "Callable[[object], Tally] | None" = None
    """Finds a dataset's tally. Only `potluck run` sets this, and without it nothing is counted."""

    def __init__(self, number: int, name: str) -> None:
        self.number, self.name = number, name
        """`number` begins at 1. The cache counts its hits under it."""
        self.passes = 0
        self.starting_seconds = 0.0
        """How long the loop has waited for the first batches of passes."""
        self.workers: Workers | None = None
        self.is_stream = False
        self.wants_workers_to_share = False
        self.left_to_torch: str | None = None
        """Why torch's own code has read the dataset, if it has."""
        self._waited_before = 0.0
        self._loaders: dict[Notices, tuple[Stats, _native.LoopStats]] = {}

    def began(self, plan: Plan, notices: Notices, counts: Stats, loop: _native.LoopStats) -> None:
        self.passes += 1
        self.workers, self.is_stream = plan.workers, plan.is_stream
        self._loaders[notices] = counts, loop
        self._waited_before = loop.waited_seconds

    def delivered_first(self, loop: _native.LoopStats) -> None:
        self.starting_seconds += loop.waited_seconds - self._waited_before

    @property
    def loaders(self) -> int:
        return len(self._loaders)

    @property
    def complaint(self) -> str | None:
        """The latest warning that a loader does not share."""
        return next((it.complaint for it in reversed(self._loaders) if it.complaint), None)

    def total(self) -> Stats:
        total = Stats()
        for counts, loop in self._loaders.values():
            total.delivered += counts.delivered
            total.hits += counts.hits
            total.waited_seconds += loop.waited_seconds
        return total
