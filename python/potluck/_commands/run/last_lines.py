"""The line for each dataset that `potluck run` prints when a script ends."""

import contextlib
import os
import stat
import time
import weakref

from potluck._cache.job import HITS, Counters
from potluck._commands.run.advice import advice
from potluck._frameworks.ranks import Rank, own_rank
from potluck._loader.identity import identify
from potluck._loader.tally import Tally
from potluck._support.log import count, printable

# A script may make a new dataset for each step. All beyond this many have one line together.
_MAX_LINES = 16


class _Process:
    def __init__(self) -> None:
        self.tallies: dict[str, Tally] = {}
        self.by_object: dict[int, Tally] = {}
        """The tallies of the datasets that are alive, by their `id`."""
        self.first_read, self.rank = 0.0, Rank(0)


_process = _Process()
os.register_at_fork(after_in_child=_process.__init__)  # type: ignore[misc]


def tally_of(dataset: object) -> Tally:
    """Datasets that look alike have one tally, since a script may build its own again and again."""
    if tally := _process.by_object.get(id(dataset)):
        return tally
    tallies = _process.tallies
    if not tallies:
        # The ranks' group may be gone by the time that the script ends.
        _process.first_read, _process.rank = time.monotonic(), own_rank()
        _tell_commands()
    identity = identify(dataset, None)
    held = getattr(dataset, "__dict__", {}).values()
    looks = repr([identity, [it for it in held if isinstance(it, str | os.PathLike)]])
    name = printable(identity["class"])
    name += "" if identity["length"] is None else f" of {identity['length']}"
    if looks not in tallies and len(tallies) >= _MAX_LINES:
        looks = name = "all further datasets"
    tally = tallies.setdefault(looks, Tally(len(tallies) + 1, name))
    with contextlib.suppress(TypeError):
        weakref.finalize(dataset, _process.by_object.pop, id(dataset), None)
        _process.by_object[id(dataset)] = tally
    return tally


def _tell_commands() -> None:
    """Lets the process that a command has started know of a loader. See `sitecustomize.py`."""
    for pipe in os.environ.get("POTLUCK_RUN_PIPES", "").split():
        path, _, inode = pipe.partition(":")
        with contextlib.suppress(OSError):
            status = os.stat(path)
            # The script may have closed the pipe, and opened something else under its number.
            if stat.S_ISFIFO(status.st_mode) and str(status.st_ino) == inode:
                with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as link:
                    link.write(b".")


def lines() -> list[str]:
    _, rank, ranks = _process.rank
    prefix = f"rank {rank}: " if ranks > 1 else ""
    return [prefix + _line(tally) for tally in _process.tallies.values()]


def _line(tally: Tally) -> str:
    if not tally.passes:
        why = tally.left_to_torch
        return f"{tally.name} was read by torch, because {why}" if why else f"{tally.name}: unread"
    total, seconds = tally.total(), time.monotonic() - _process.first_read
    cache_hits = Counters.of_tally(tally.number).get(HITS)
    loaders = f" through {tally.loaders} loaders" if tally.loaders > 1 else ""
    return (
        f"{tally.name}: delivered {count(total.delivered, 'sample')}{loaders}, {total.hits} from "
        f"other jobs, with {count(cache_hits, 'result')} from the cache; the loop waited "
        f"{total.waited_seconds:.1f} of {seconds:.1f} s. {advice(tally, seconds, cache_hits)}"
    )
