"""A training script as data, which prints so that a person can write it out again."""

from dataclasses import dataclass, fields


def _call(spec):
    """Arguments that have their default are left out, so that what is special stands out."""
    given = [it.name for it in fields(spec) if getattr(spec, it.name) != it.default]
    arguments = ", ".join(f"{name}={getattr(spec, name)!r}" for name in given)
    return f"{type(spec).__name__}({arguments})"


@dataclass(frozen=True)
class Dataset:
    """Loaders of one job whose descriptions of a dataset are equal read one object."""

    kind: str
    length: int
    name: str = "train"
    draws: tuple[str, ...] = ()
    traits: tuple[str, ...] = ()
    labels: str | None = None

    __repr__ = _call


@dataclass(frozen=True)
class Loader:
    dataset: Dataset
    order: str = "sequential"
    batch_size: int | None = 1
    drop_last: bool = False
    workers: int = 0
    persistent: bool = False
    prefetch: int | None = None
    generator: int | None = None
    sampler_seed: int | None = None
    worker_init: str | None = None
    collate_draws: bool = False
    held_out_fold: int | None = None

    __repr__ = _call

    @property
    def indices(self):
        return [it for it in range(self.dataset.length) if it % 3 != self.held_out_fold]

    @property
    def has_own_seed(self):
        return self.generator is not None or self.sampler_seed is not None


class Step:
    """A call of one of the interpreter's methods."""

    def __init__(self, action, *arguments, **options):
        self.action, self.arguments, self.options = action, arguments, options

    def __repr__(self):
        options = [f"{name}={value!r}" for name, value in self.options.items()]
        return f"{self.action}({', '.join([*map(repr, self.arguments), *options])})"


@dataclass(frozen=True)
class Job:
    """`way` is "class" for `potluck.DataLoader`, and "run" for `potluck run`."""

    way: str
    loaders: list[Loader]
    steps: list[Step]
    ranks: int = 1


@dataclass(frozen=True)
class Script:
    seed: int
    jobs: list[Job]
    share: str | None = None

    def __str__(self):
        lines = []
        for number, job in enumerate(self.jobs):
            way = "potluck run" if job.way == "run" else "potluck.DataLoader"
            lines.append(f"job {number}: {way}, share={self.share!r}, ranks={job.ranks}")
            lines += [f"  loader {n} = {loader}" for n, loader in enumerate(job.loaders)]
            lines += [f"  {n:3}  {step}" for n, step in enumerate(job.steps)]
        return "\n".join(lines)
