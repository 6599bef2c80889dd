"""Checks what a job of `stream_job.py` has reported against torch's own loader."""

import collections
import functools
import json
import re
from dataclasses import dataclass, field

import torch

from stream_job import digest

LOST_WORKER = re.compile(
    r"worker \d \(pid (\d+)\) was killed by signal 9 \(Killed\), "
    "and its part of the iterable dataset cannot be redone"
)


@dataclass
class Pass:
    seed: int
    number: int
    """How many passes its workers have had before."""
    workers: list[int] = field(default_factory=list)
    batches: list[tuple[str, int, int]] = field(default_factory=list)
    """Each batch's digest, lane and hits."""
    kills: dict[int, int] = field(default_factory=dict)
    """For each worker that was killed, how many batches the job had by then."""
    is_whole: bool = False
    error: str | None = None


def passes_in(report):
    passes = []
    # The last piece is empty, or a line that is being written.
    for line in report.read_text().split("\n")[:-1]:
        match json.loads(line):
            case ["pass", seed, number]:
                passes.append(Pass(seed, number))
            case ["workers", pids]:
                passes[-1].workers = pids
            case ["batch", *batch]:
                passes[-1].batches.append(tuple(batch))
            case ["killed", pid]:
                passes[-1].kills[pid] = len(passes[-1].batches)
            case ["end"]:
                passes[-1].is_whole = True
            case ["error", message]:
                passes[-1].error = message
    return passes


@functools.cache
def torch_passes(kind, seed):
    loader = kind.loader(torch.utils.data.DataLoader, delay=0)
    loader.generator.manual_seed(seed)
    return [list(map(digest, loader)) for _ in range(kind.passes_of_workers)]


def check(kind, report):
    """Check every pass, also one that was cut short, and count what happened in them."""
    passes, counts = passes_in(report), collections.Counter()
    killed = {pid for it in passes for pid in it.kills}
    for at, it in enumerate(passes):
        where = f"{kind}, pass {at} (seed {it.seed}, number {it.number}, kills {it.kills})"
        expected = torch_passes(kind, it.seed)[it.number]
        _check_batches(it, expected, where)
        _check_ending(it, len(expected), killed, where)
        counts.update(
            passes=it.is_whole,
            errors=bool(it.error),
            batches=len(it.batches),
            hits=sum(hits for *_, hits in it.batches),
            catch_ups=_count_catch_ups(it),
        )
    return counts


def _check_batches(it, expected, where):
    got = [found for found, *_ in it.batches]
    for number, found in enumerate(got):
        assert [found] == expected[number : number + 1], f"batch {number} is wrong in {where}"
    assert not it.is_whole or got == expected, f"only {len(got)} batches came in {where}"


def _check_ending(it, length, killed, where):
    if it.error:
        named = LOST_WORKER.fullmatch(it.error)
        assert named and int(named[1]) in killed, f"{it.error!r} ended {where}"
    # A worker that dies late may have made all its batches, but none runs half a pass ahead.
    is_lost = any(had < length / 2 and pid in it.workers for pid, had in it.kills.items())
    assert not (is_lost and it.is_whole), f"a worker's death went unreported in {where}"


def _count_catch_ups(it):
    """How often a lane read its own stream after it had taken rows from another job."""
    was_taking, count = {}, 0
    for _, lane, hits in it.batches:
        count += was_taking.get(lane, False) and not hits
        was_taking[lane] = bool(hits)
    return count
