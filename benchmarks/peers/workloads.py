"""What is measured, and the target for each figure."""

from dataclasses import dataclass, field, replace

from .job import CORES, SIDE, Job
from .loaders import LOADERS

SHARING_PEERS = ("tf.data", "tensorsocket", "tensorsocket-shm", "ray")
PEERS = ("torch", *SHARING_PEERS)


@dataclass(frozen=True)
class Target:
    """A bound on a figure of the case `of`, or on its ratio to the fastest of the cases `over`."""

    title: str
    figure: str
    over: tuple[str, ...] = ()
    at_least: float | None = None
    at_most: float | None = None
    of: str = "potluck"


@dataclass(frozen=True)
class Workload:
    title: str
    cases: dict[str, Job]
    targets: list[Target] = field(default_factory=list)
    method: str = "steady"
    """The module that measures it."""
    setting: int | None = None
    """For every case, in place of tuning."""


def _cases(job, *peers):
    return {name: replace(job, loader=name) for name in ("potluck", *peers)}


def _ready(size, trainers):
    return Job(size, trainers, batch_size=None, shared=trainers > 1)


def _speed(over, at_least, title=None, **options):
    return Target(
        f"speed over {title or LOADERS[over[0]].title}", "rate", over, at_least, **options
    )


def _small(trainers, title):
    targets = [_speed(("torch",), 8), _speed(PEERS, 3, "the best peer")]
    return Workload(title, _cases(_ready("small", trainers), *PEERS), targets)


_SWEEP = Job("jpeg", 8, shared=True)
_REMOTE = replace(_ready("large", 1), shared=True)

WORKLOADS = {
    "jpeg-1": Workload("JPEG sweep, 1 trainer", _cases(replace(_SWEEP, trainers=1), *PEERS)),
    "jpeg-8": Workload(
        "JPEG sweep, 8 trainers",
        _cases(_SWEEP, *PEERS),
        [
            _speed(("torch",), 7),
            _speed(SHARING_PEERS, 2.3, "the best sharing peer"),
            Target("memory over torch DataLoader", "memory_mib", ("torch",), at_most=1),
            Target("memory over the best sharing peer", "memory_mib", SHARING_PEERS, at_most=1),
        ],
    ),
    "mixed": Workload(
        "JPEG sweep, 8 trainers with staggered starts, mixed speeds and mixed batch sizes",
        # A window of a quarter of the data: the default would hold all of it.
        _cases(replace(_SWEEP, data="jpeg-counted", window=512 * SIDE * SIDE * 3)),
        [
            Target("work over the ideal", "work", at_most=1.15),
            Target("inexact passes", "inexact", at_most=0),
        ],
        method="mixed",
        setting=max(1, CORES // 2),
    ),
    "float32": Workload(
        "JPEG as float32, 1 trainer",
        _cases(Job("jpeg-float32"), "torch"),
        [_speed(("torch",), 1.2)],
    ),
    "large-1": Workload(
        "Ready 9.6 MB batches, 1 trainer",
        _cases(_ready("large", 1), *PEERS, "memcpy"),
        [_speed(("torch",), 11), _speed(("memcpy",), 0.5)],
    ),
    "large-8": Workload(
        "Ready 9.6 MB batches, 8 trainers",
        _cases(_ready("large", 8), *PEERS),
        [_speed(PEERS, 4, "the best peer")],
    ),
    "small-1": _small(1, "Ready 16 KiB batches, 1 trainer"),
    "small-8": _small(8, "Ready 16 KiB batches, 8 trainers"),
    "cheap": Workload(
        "A TensorDataset, batch 256, 1 trainer",
        _cases(Job("tensors", batch_size=256), "torch"),
        [_speed(("torch",), 1)],
    ),
    "cheap-subclass": Workload(
        "A subclass of TensorDataset, batch 256, 1 trainer",
        _cases(Job("tensors-subclass", batch_size=256), "torch"),
        [_speed(("torch",), 1)],
    ),
    "hub": Workload(
        "The hub's CPU, ready 16 KiB batches",
        {f"{n} trainers": replace(_ready("small", n), loader="potluck") for n in (8, 64)},
        [Target("64 trainers over 8", "hub_us", ("8 trainers",), at_most=1.5, of="64 trainers")],
        setting=1,
    ),
    "pause": Workload(
        "The pause between epochs, 1.28 million file paths, shared",
        _cases(Job("paths", batch_size=256, shared=True), "torch"),
        [Target("pause over torch DataLoader", "pause_ms", ("torch",), at_most=1)],
        method="pause",
        setting=2,
    ),
    "idle": Workload(
        "An idle feed of 8 trainers",
        _cases(_ready("small", 8), "torch"),
        [Target("per cent of one core", "idle_percent", at_most=1)],
        method="idle",
        setting=1,
    ),
    "remote": Workload(
        "Ready 9.6 MB batches over TCP on loopback, 1 trainer",
        {name: replace(_REMOTE, loader=name) for name in ("potluck-remote", "tf.data")},
        [_speed(("tf.data",), 1.5, of="potluck-remote")],
    ),
}
