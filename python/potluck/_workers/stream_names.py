"""The name of a lane of a shared stream. `LaneName` in potluck-hub explains its three parts.

The jobs in a feed have one fingerprint already. The name covers what else decides a lane's rows.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from potluck._native import digest_bytes
from potluck._objects import origins
from potluck._random.draws import DrawWatch
from potluck._workers.lane import state_digest
from potluck._workers.setup import WorkerConfig
from potluck._workers.stateful import StreamPosition

SEED_IT = "Seed it with a fixed number, or with torch.utils.data.get_worker_info().seed"


class LaneName:
    def __init__(
        self, config: WorkerConfig, held: list[Any], start: StreamPosition, history: object
    ) -> None:
        """`history` stands for what a persistent worker's earlier iterations have left behind."""
        self._worker = config.rank, config.num_workers, config.number
        self._seeds = _hash(config.seed, state_digest(held), start, history)
        self._held, self._generators = held, b""
        self.why_unrepeatable: str | None = None
        self.parts: tuple[int, int, int] | None = None

    @contextlib.contextmanager
    def watching_first_row(self) -> Iterator[None]:
        """A generator that is seeded by the clock may give two jobs the same first shard by chance,
        so equal rows are not enough. The generators that the stream seeds must be equal too."""
        draws = DrawWatch([])
        draws.new_generators = {}
        with draws:
            yield
        # Libraries make generators for such things as the names of temporary files.
        made = [it for it, module in draws.new_generators.items() if not origins.is_library(module)]
        self._generators = state_digest([*self._held, *made])
        if not all(map(origins.is_library, +draws.numpy_seeds)):
            self.why_unrepeatable = (
                f"the stream does not repeat: it makes a NumPy generator without a seed. {SEED_IT}"
            )

    def complete(self, first_row_digest: bytes, batch_rows: int | None) -> None:
        """`batch_rows` is given if the lane is of use only to jobs with that batch size."""
        start = _hash(first_row_digest, self._generators)
        self.parts = _hash(self._worker, batch_rows), self._seeds, start


def _hash(*parts: object) -> int:
    return int.from_bytes(digest_bytes(repr(parts).encode())[:8], "little")
