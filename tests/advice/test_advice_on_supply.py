"""A job that waits for its input follows `potluck doctor`. Its advice of Ray is in on_ray.py."""

import itertools
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from advice_tools import MANY_HITS, loader

from doctor import being_read, doctor_says, on_one_cpu
from harness import SUPPORT, wait_until
from jobs.launch import free_port
from potluck import DataLoader, cache
from samples import Samples, calls

pytestmark = pytest.mark.lengthy


def note(path, text):
    with open(path, "a") as log:
        log.write(text)


class Downloads(Samples):
    """Notes when it begins and ends each sample."""

    def __getitem__(self, index):
        note(self.folder, "(")
        time.sleep(0.1)
        note(self.folder, ")")
        return index


def most_in_hand(log):
    return max(itertools.accumulate(1 if mark == "(" else -1 for mark in log.read_text() + ")"))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_more_workers(tmp_path):
    before, after = tmp_path / "before", tmp_path / "after"
    with DataLoader(Downloads(folder=before), num_workers=1) as made, being_read(made):
        report = doctor_says("More workers would help")
    wanted = int(re.search(r"(\d+) in place of 1, over all trainers' num_workers", report)[1])
    assert most_in_hand(before) == 1 < wanted
    after.touch()
    with DataLoader(Downloads(folder=after), num_workers=wanted) as made:
        batches = itertools.chain.from_iterable(itertools.repeat(made))
        wait_until(lambda: [*itertools.islice(batches, wanted)] and most_in_hand(after) == wanted)


def test_a_loader_without_workers(tmp_path):
    def first_step(workers):
        (tmp_path / "calls").write_bytes(b"")
        next(batches := iter(DataLoader(Samples(folder=tmp_path), num_workers=workers)))
        return batches

    with DataLoader(Samples(delay=0.05)) as made, being_read(made):
        doctor_says("trainers prepare samples between their steps. Set num_workers.")
    _held = first_step(workers=0)
    assert calls(tmp_path) == 1
    _held = first_step(workers=1)
    wait_until(lambda: calls(tmp_path) > 1)


class Augmented:
    def __init__(self, decode):
        self.decode = decode

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.decode(index) + random.random()


def test_the_cache_around_the_steps_that_are_not_random(tmp_path):
    def decode(index):
        note(tmp_path / "calls", ".")
        time.sleep(0.04)
        return index

    with loader(Augmented(decode), batch_size=1) as made, being_read(made):
        report = doctor_says("potluck.cache around the steps that are not random")
    assert "potluck.cache(dataset)" not in report
    (tmp_path / "calls").unlink()
    with loader(Augmented(cache(decode, version="1"))) as made:
        samples = {sample for _ in range(5) for batch in made for sample in batch.tolist()}
    assert len(samples) == 40 and calls(tmp_path) < 16


class Spinning:
    """Notes each sample in a file that is named after the process that has the worker."""

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        began = time.thread_time()
        while time.thread_time() - began < 0.005:
            pass
        note(str(os.getppid()), f"{(copy := random.getrandbits(62))}\n")
        return copy


@pytest.mark.slow
def test_lending_when_the_cpus_are_full(tmp_path, monkeypatch):
    def made_by(pid):
        return set(map(int, (tmp_path / str(pid)).read_text().split()))

    monkeypatch.chdir(tmp_path)
    with on_one_cpu(), loader(Spinning()) as made, being_read(made):
        doctor_says("add other hosts' cores with `potluck lend` after setting POTLUCK_ENDPOINT")

    monkeypatch.setenv("POTLUCK_ENDPOINT", f"127.0.0.1:{free_port()}")
    monkeypatch.setenv("POTLUCK_TOKEN", "a-token-for-these-tests-alone")
    folders = os.pathsep.join(map(str, [Path(__file__).parent, SUPPORT, SUPPORT.parent]))
    monkeypatch.setenv("PYTHONPATH", folders, prepend=os.pathsep)
    command = [sys.executable, "-m", "potluck", "lend", f"{__name__}:Spinning", "--workers", "1"]
    with loader(Spinning()) as made, subprocess.Popen(command) as lender:
        try:
            batches, seen = itertools.chain.from_iterable(itertools.repeat(made)), set()

            def lent():
                seen.update(next(batches).tolist())
                return seen - made_by(os.getpid())

            next(batches)
            wait_until((tmp_path / str(lender.pid)).exists, seconds=90)
            wait_until(lambda: len(lent()) > MANY_HITS)
            assert lent() <= made_by(lender.pid)
        finally:
            lender.terminate()
