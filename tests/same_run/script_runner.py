"""Runs each rank of a script in a forked process, since importing torch takes seconds."""

import contextlib
import functools
import multiprocessing
import os
import random
import signal
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
from script_arguments import seed_everything
from script_interpreter import Interpreter
from torch.utils import data

from potluck import DataLoader
from potluck._commands.run import loaders

_FORK = multiprocessing.get_context("fork")
PATIENCE_SECONDS = 60


class Crashed(Exception):
    """A process of the script raised an error, died or hung."""


def run(script, under):
    """What each (job, rank) saw, under "torch" or under "potluck"."""
    places = [(number, rank) for number, job in enumerate(script.jobs) for rank in range(job.ranks)]
    barrier, processes, pipes = _FORK.Barrier(len(places)), [], {}
    with tempfile.TemporaryDirectory(prefix="script-", ignore_cleanup_errors=True) as folder:
        Path(folder, "labels").write_text("0")
        try:
            for place in places:
                near, far = _FORK.Pipe(duplex=False)
                rank = functools.partial(_run_rank, script, under, *place, Path(folder), barrier)
                process = _FORK.Process(target=_answer, args=(rank, far))
                process.start()
                far.close()
                processes.append(process)
                pipes[near] = place
            return _collect(pipes, under)
        finally:
            for process in processes:
                process.kill()
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()


def _collect(pipes, under):
    deadline, seen = time.monotonic() + PATIENCE_SECONDS, {}
    while pipes:
        if not (ready := wait(list(pipes), max(0, deadline - time.monotonic()))):
            raise Crashed(f"under {under}, these (job, rank) hung: {list(pipes.values())}")
        with ready[0] as pipe:
            place = pipes.pop(pipe)
            try:
                seen[place] = pipe.recv()
            except EOFError:
                seen[place] = "it died"
        if isinstance(seen[place], str):
            raise Crashed(f"under {under}, job {place[0]} rank {place[1]} failed: {seen[place]}")
    return dict(sorted(seen.items()))


def _answer(rank, pipe):
    # With a group of its own, the process can be ended together with its workers.
    os.setpgid(0, 0)
    try:
        pipe.send(rank())
    except Exception:
        pipe.send(traceback.format_exc())


def _run_rank(script, under, number, rank, folder, barrier):
    job = script.jobs[number]
    # A killed process leaves multiprocessing's sockets behind, so they go into the folder.
    tempfile.tempdir = str(folder)
    torch.set_num_threads(1)
    # This stands for the entropy that a new interpreter starts with, but can be replayed.
    seed_everything(random.Random(f"{script.seed} {number} {rank}").getrandbits(63))
    if job.ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = f"file://{folder}/store-{number}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=job.ranks)
    make_loader = data.DataLoader
    if under == "potluck" and job.way == "run":
        os.environ.update(POTLUCK_RUN_SHARE=script.share or "", POTLUCK_RUN_ORDER="")
        before = dict(vars(data.DataLoader))
        loaders.patch(data.dataloader)
        assert vars(data.DataLoader) != before, "`potluck run` has left torch's loader as it was"
    elif under == "potluck":
        sharing = {"share": script.share} if script.share else {}
        make_loader = functools.partial(DataLoader, **sharing)
    return Interpreter(job, rank, make_loader, folder / "labels", barrier.wait).run()
