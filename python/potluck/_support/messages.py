"""The named types that cross between Python and Rust.

A key that Rust hands over is an integer, or else the bytes of its pickle.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Collation: TypeAlias = Literal["rows", "separate", "fused"]
Parts: TypeAlias = list[tuple[str, str]]
"""The names and values of what went into a fingerprint."""


class Piece(NamedTuple):
    """Consecutive rows with one schema. NumPy can view each column's memory."""

    schema: bytes
    rows: int
    columns: list[Any]
    lengths: list[list[int] | None]
    """For each ragged column, the length of each row."""


class Origin(NamedTuple):
    """The keys and seeds from which some rows are made."""

    keys: list[Any]
    seeds: list[int]
    rows: list[int] | None = None
    """If the keys were seeded together, the ones that a batch took. Otherwise it took all."""


class Listing(NamedTuple):
    name: str
    order: str
    fingerprint: bytes
    window_bytes: int
    parts: Parts


class Sharing(NamedTuple):
    """Which feed to join, and which job the trainer belongs to."""

    name: str
    order: str
    fingerprint: bytes
    window_bytes: int
    parts: Parts
    samples: int | None
    endpoint: object
    job: int
    lends_only: bool = False


class Profile(NamedTuple):
    """How a trainer reads the feed's dataset. `protocol.rs` in potluck-hub explains the fields."""

    samples: int = 0
    map: NDArray[np.uint32] | None = None
    weights: NDArray[np.float64] | None = None
    seeds_together: bool = False
    is_audited: bool = False
    is_shuffled: bool = False
    reads_finite_stream: bool = False
    rank: int = 0
    repeats: bool = False
    may_reorder: bool = False
    cannot_share: bool = False
    audit_keys: Sequence[int] = ()
    audit_limit: int | None = None
    agreement: int | None = None
    timeout: float = 0
    window_limit: int | None = None
    lets_window_grow: bool = False


class PassSettings(NamedTuple):
    needs: list[bytes]
    collation: Collation
    own_order: bool
    wants_origins: bool
    checks_files: bool


class Lane(NamedTuple):
    """The worker that must make a batch. If `start` is not empty, it first restores that state."""

    worker: int
    start: bytes


class RowErrors(NamedTuple):
    errors: dict[int, bytes]
    """The packed exception of each row that failed, by its position in the task or the batch."""


class TaskError(NamedTuple):
    error: bytes
    """A packed exception that no single sample is to blame for."""


class WorkersDie(NamedTuple):
    """The task keeps killing its workers, and no single sample is to blame."""


class Verdict(NamedTuple):
    """How a row that a worker made again differs from another trainer's."""

    difference: str
    repeats: bool
    """True if this worker gets the same row each time, so that it is the pipelines that differ."""


class FileChanged(NamedTuple):
    """A file has changed since the feed read it, so all the feed's workers must be replaced."""

    change: str


Cause: TypeAlias = RowErrors | TaskError | WorkersDie | Verdict | FileChanged
"""Why a task, or the batch that needed it, has failed."""


class Joined(NamedTuple):
    window_bytes: int
    trainers: list[int]
    workers: int


class CutOff(NamedTuple):
    why: str


class SeedAgreed(NamedTuple):
    seed: int


class Agreed(NamedTuple):
    agreement: int


class HubReplaced(NamedTuple):
    """The hub was lost, and the session has repeated its open requests to a new one."""


class WorkerDied(NamedTuple):
    number: int


class Received(NamedTuple):
    batch: int
    pieces: list[Piece]
    indices: bytes
    """The indices that the hub chose, if it did, as 32-bit integers."""
    origins: list[Origin]
    hits: int
    misses: int
    skipped: int
    foreign: int
    """How many rows another trainer's worker has made."""
    lane_state: bytes
    stream_state: bytes


class Failed(NamedTuple):
    batch: int
    attempt: int
    indices: list[int]
    cause: Cause
    lane_state: bytes


class PendingTask(NamedTuple):
    """A task that holds a trainer up. As an event, it says that the trainer's worker is stuck."""

    worker_pid: int | None
    own_worker: int | None
    seconds: float
    keys: list[Any]
    since_detour: float | None


class Mismatch(NamedTuple):
    """A check of the audit has failed."""

    cause: Cause
    must_leave: bool
    was_admitted: bool


class Fetch(NamedTuple):
    origin: Origin
    collate_seed: int | None
    deadly: list[int]
    one_by_one: bool
    lane_start: bytes | None = None
    """Set if this is the next batch of the worker's lane, which is not seeded. See `Lane`."""


class Collate(NamedTuple):
    pieces: list[Piece]
    seed: int


class Check(NamedTuple):
    """Another trainer's rows, to be made again and compared."""

    pieces: list[Piece]
    origin: Origin


class ReadStream(NamedTuple):
    rows: int
    collate: bool
    iteration: int
    """The worker calls `iter()` on the dataset again whenever this changes."""
    lane_start: bytes | None


class StreamStep(NamedTuple):
    """Work on a batch of a shared stream. `protocol/stream.rs` in potluck-hub has the fields."""

    iteration: int
    first: int
    rows: int
    received: int
    offer: list[bytes]
    lane_start: bytes | None


class StepReport(NamedTuple):
    name: tuple[int, int, int] | None
    may_take: bool
    may_run_ahead: bool
    position: int
    rows_read: int
    mark: tuple[bool, bytes] | None
    answer: Literal["block", "offer"] | None


class ReadEndless(NamedTuple):
    rows: int


class CheckFiles(NamedTuple):
    notes: list[bytes]


class Notes(NamedTuple):
    """What a worker says of a task. `protocol.rs` in potluck-hub explains the fields."""

    lane_state: bytes = b""
    files: bytes = b""
    kept_files: bytes = b""
    stream_state: bytes = b""
    step: StepReport | None = None


class Dismissed(NamedTuple):
    """The trainer has no more use for this worker."""


class Reserved(NamedTuple):
    memory: Any
    starts: list[int]


Event: TypeAlias = (
    Joined
    | HubReplaced
    | CutOff
    | SeedAgreed
    | Agreed
    | WorkerDied
    | Received
    | Failed
    | PendingTask
    | Mismatch
    | FileChanged
)
Task: TypeAlias = Fetch | Collate | Check | ReadStream | StreamStep | ReadEndless | CheckFiles
Change: TypeAlias = (
    Literal["workers started", "began fused", "company arrived", "pass ended", "closed"]
    | Literal["outdated", "needs own process"]
    | Mismatch
)
"""What moves a trainer's sharing on. `sharing_state.rs` in potluck-hub explains each."""
Action: TypeAlias = Literal["continue", "rest", "leave", "ask again", "rejoin", "read here"]
