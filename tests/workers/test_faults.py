"""Processes die, stop and hang, and everyone else's passes stay exact."""

import os
import signal
import threading
from pathlib import Path

import chaos
import psutil
import pytest

from harness import (
    TrainerError,
    assert_nothing_left,
    feeds,
    hubs,
    is_live,
    signal_if_there,
    stretched,
    wait_until,
)
from potluck import DataLoader
from samples import Samples, assert_exact, one_pass

pytestmark = pytest.mark.lengthy

KEPT = {"persistent_workers": True}
SLOW = {"length": 400, "delay": 0.001}


@pytest.fixture
def trio(start):
    """Three trainers, each a few batches into its first pass. The first started the hub."""
    trainers = []
    for options in (KEPT, {"collate_fn": "stack", **KEPT}, {"num_workers": 0}):
        trainers.append(start(SLOW, **options))
        trainers[-1].read(2)
    return trainers


def finish_exactly(trainers, passes=2):
    for trainer in trainers:
        trainer.finish_in_background(passes)
    for trainer in trainers:
        assert_exact(trainer.answer(), SLOW["length"])


def leave(trainers):
    for trainer in trainers:
        trainer.quit()
    assert_nothing_left()


def test_killed_workers_are_replaced(trio):
    victims = trio[0].workers() + trio[1].workers()
    for pid in victims:
        os.kill(pid, signal.SIGKILL)
    finish_exactly(trio)
    assert len(set(trio[0].workers() + trio[1].workers()) - set(victims)) == 2
    assert "was killed by signal 9" in trio[0].log()
    leave(trio)


@pytest.mark.parametrize("share", [None, "test"])
def test_a_segfault_and_a_lost_hub_change_no_byte(start, tmp_path, share):
    expected = start(seed=1, share=None, num_workers=0).finish(2)
    dataset = {"folder": str(tmp_path), "traps": {17: "crash once", 150: "crash once"}}
    trainer = start(dataset, seed=1, share=share, num_workers=2)
    trainer.read(3)
    for hub in hubs():
        os.kill(hub, signal.SIGKILL)
    assert trainer.finish(2) == expected
    assert trainer.log().count("killed by signal 11") == 2
    trainer.quit()


@pytest.mark.parametrize("victim", range(3))
def test_any_trainer_may_be_killed(trio, victim):
    trio.pop(victim).finish_in_background(100).kill()
    finish_exactly(trio)
    leave(trio)


def test_killing_every_trainer_leaves_nothing_even_if_a_worker_is_stopped(trio):
    os.kill(*trio[0].workers(), signal.SIGSTOP)
    for trainer in trio:
        trainer.finish_in_background(100).kill()
    assert_nothing_left()


def test_the_hub_may_be_killed_again_while_it_is_replaced(trio):
    for trainer in trio:
        trainer.finish_in_background(3, 0.002)
    killed = set()
    while len(killed) < 6:
        for hub in wait_until(lambda: set(hubs()) - killed):
            signal_if_there(hub, signal.SIGKILL)
            killed.add(hub)
    for trainer in trio:
        assert_exact(trainer.answer(), SLOW["length"])
    wait_until(lambda: [len(feed["trainers"]) for feed in feeds()] == [3])
    leave(trio)


def test_a_stopped_hub_is_replaced(trio):
    (hub,) = hubs()
    stopped = psutil.Process(hub)
    stopped.suspend()
    finish_exactly(trio)
    assert not is_live(stopped)
    leave(trio)


def test_a_hub_that_is_stopped_at_the_end_does_not_stay(trio):
    finish_exactly(trio, 1)
    os.kill(*hubs(), signal.SIGSTOP)
    leave(trio)


def test_ctrl_z_holds_up_nobody_and_corrupts_nothing(start):
    dataset = {**SLOW, "width": 4096}
    sleeper = start(dataset, num_workers=3, window="256KiB")
    sleeper.read()
    other = start(dataset)
    other.read()
    sleeper.finish_in_background(4)
    os.killpg(sleeper.pid, signal.SIGSTOP)
    assert_exact(other.finish(2), 400)
    other.finish_in_background(4)
    os.killpg(sleeper.pid, signal.SIGCONT)
    assert_exact(sleeper.answer(), 400)
    assert_exact(other.answer(), 400)
    assert "hub was lost" not in sleeper.log() + other.log()
    leave([sleeper, other])


@pytest.mark.parametrize("options", [{}, {"share": None, "seed": 1}, {"share": None, "timeout": 2}])
def test_a_hung_workers_task_goes_to_another(start, tmp_path, options):
    dataset = {"folder": str(tmp_path), "traps": {17: "hang once"}}
    if "timeout" in options:
        options = options | {"timeout": stretched(options["timeout"])}
    trainer = start(dataset, num_workers=2, **options)
    assert_exact(trainer.finish(2), 200)
    leave([trainer])


@pytest.mark.parametrize(("share", "index"), [(None, 17), ("test", 17), ("test", 0)])
def test_timeout_names_the_index_that_is_stuck(start, share, index):
    limit = stretched(1.5)
    trainer = start({"traps": {index: "hang"}}, timeout=limit, share=share)
    with pytest.raises(TrainerError, match=rf"timed out after {limit} .* for dataset\[{index}\]"):
        trainer.finish()
    leave([trainer])


def test_32_trainers_that_start_at_once_meet_in_one_feed(start):
    trainers = [start(num_workers=number % 2) for number in range(32)]
    for trainer in trainers:
        trainer.answer()
    for trainer in trainers:
        trainer.finish_in_background(2)
    for trainer in trainers:
        assert_exact(trainer.answer(), 200)
    assert [len(feed["trainers"]) for feed in feeds()] == [32]
    leave(trainers)


def test_loaders_made_in_threads_outlive_them():
    loaders, passes = [], []

    def begin():
        loader = DataLoader(Samples(), 8, shuffle=True, num_workers=1, share="a", **KEPT)
        passes.append(one_pass(loader))
        loaders.append(loader)

    threads = [threading.Thread(target=begin) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    workers = [worker["pid"] for worker in feeds()[0]["workers"]]
    for loader, first in zip(loaders, passes, strict=True):
        assert_exact([first], 200)
        assert_exact([one_pass(loader)], 200)
    assert [worker["pid"] for worker in feeds()[0]["workers"]] == workers
    assert len(workers) == 4


def test_a_forked_child_may_exit_read_or_linger(start):
    trainer = start(SLOW)
    trainer.read()
    workers = trainer.workers()
    assert trainer.run_child(reads=False) == 0
    assert trainer.run_child(reads=True) == 0
    assert trainer.workers() == workers
    finish_exactly([trainer])
    assert "Traceback" not in trainer.log()

    lingering = psutil.Process(trainer.leave_child())
    try:
        trainer.kill()
        wait_until(lambda: not hubs(), 10)
        assert not any("memfd:potluck" in area.path for area in lingering.memory_maps())
    finally:
        lingering.kill()
    assert_nothing_left()


@pytest.mark.parametrize("share", [None, "test"])
def test_a_loader_that_is_dropped_mid_pass_frees_everything(start, share):
    trainer = start(SLOW, share=share, num_workers=2)
    trainer.answer()
    process = psutil.Process(trainer.pid)
    before = process.num_fds(), process.num_threads()
    trainer.read()
    trainer.drop_loader()
    assert trainer.workers() == []
    wait_until(lambda: not hubs() and process.num_fds() == before[0], 10)
    wait_until(lambda: process.num_threads() <= before[1], 10)


def test_ctrl_c_exits_with_one_traceback(start, tmp_path):
    trainer = start({"folder": str(tmp_path), "traps": {17: "hang once"}}).finish_in_background()
    wait_until(lambda: (tmp_path / "caught-17").is_symlink())
    os.killpg(trainer.pid, signal.SIGINT)
    assert trainer.process.wait(10) == -signal.SIGINT
    assert trainer.log().count("Traceback") == 1
    assert_nothing_left()


def test_a_short_chaos_run(tmp_path):
    report = chaos.run(faults=40, seed=0, folder=tmp_path)
    assert sum(report.faults.values()) == 40


CRASHING_HUB = """
import ctypes, os, runpy, sys, threading, time

def crash():
    while {has_trainer} and not any("pidfd" in target for target in descriptors()):
        time.sleep(0.001)
    time.sleep(0.02 * {has_trainer})
    {fault}

def descriptors():
    return [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]

def change_directory(_):
    threading.Thread(target=crash).start() if {has_trainer} else crash()

os.chdir = change_directory
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(
    ("has_trainer", "fault", "cause"),
    [
        (False, "raise MemoryError('at the start')", "MemoryError: at the start"),
        (True, "ctypes.string_at(0)", "Segmentation fault"),
        (True, "os.kill(os.getpid(), 9)", "killed or stopped from outside"),
    ],
)
def test_a_hub_that_keeps_crashing_ends_in_an_error_with_the_cause(
    start, has_trainer, fault, cause
):
    trainer = start({"delay": 0.05}, batch_size=32)
    trainer.wrap_hubs(CRASHING_HUB.format(has_trainer=has_trainer, fault=fault))
    with pytest.raises(TrainerError, match=f"(?s)Internal: .* hub was lost .* in a row.*{cause}"):
        trainer.finish()
    leave([trainer])


def test_the_hub_returns_memory_that_it_no_longer_needs(start):
    def resident_mebibytes():
        files = Path(f"/proc/{hub}/fd").iterdir()
        return sum(f.stat().st_blocks for f in files if "memfd:potluck" in os.readlink(f)) >> 11

    dataset = {"length": 256, "width": 1 << 17}
    small, large = start(dataset, batch_size=1, window="4MiB"), start(dataset, batch_size=128)
    small.read()
    large.read()
    (hub,) = hubs()
    assert resident_mebibytes() >= 128
    large.quit()
    wait_until(lambda: resident_mebibytes() < 64)
    assert_exact(small.finish(2), 256)
