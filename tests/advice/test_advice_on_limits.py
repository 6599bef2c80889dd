"""A job that runs into a limit of the system reads its pass once the advice is followed."""

import psutil
import pytest

from harness import TrainerError, hubs, wait_until
from samples import assert_exact

pytestmark = pytest.mark.lengthy

# It stands in for the kernel, which kills a process when memory runs out.
HUB_WITH_LITTLE_MEMORY = """
import contextlib, os, runpy, sys, threading, time

def used():
    with contextlib.suppress(OSError):
        files = [it for it in os.scandir("/proc/self/fd") if "memfd:" in os.path.realpath(it)]
        return sum(512 * file.stat().st_blocks for file in files)
    return 0

def watch():
    while used() < {limit}:
        time.sleep(0.005)
    os.kill(os.getpid(), 9)

os.chdir = lambda _: threading.Thread(target=watch, daemon=True).start()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_a_hub_that_is_killed_for_lack_of_memory(start):
    def read(mebibytes, batch_size):
        dataset = {"length": 400, "width": 1 << 14, "delay": 0.001}
        trainer = start(dataset, batch_size=batch_size, window="128KiB", share=str(batch_size))
        trainer.wrap_hubs(HUB_WITH_LITTLE_MEMORY.format(limit=mebibytes << 20))
        return trainer.finish()

    with pytest.raises(TrainerError, match="lower batch_size or give the job more memory") as lost:
        read(8, batch_size=400)
    assert "window" not in str(lost.value)
    assert_exact(read(8, batch_size=2), 400)
    assert_exact(read(1024, batch_size=399), 400)


def test_a_hub_with_the_descriptor_limit_of_another_job(start):
    def job(limit, workers):
        return start({}, ["prlimit", f"--nofile={limit}"], num_workers=workers)

    (first := job(40, workers=1)).read()
    with pytest.raises(TrainerError, match=r"ulimit -n.*that of the first job.*end them all"):
        (second := job(1024, workers=8)).finish()
    first.quit(), second.quit()
    wait_until(lambda: not hubs())
    (first := job(1024, workers=1)).finish()
    assert_exact((second := job(1024, workers=8)).finish(), 200)
    assert second.stats().hits == 200


def test_too_few_descriptors(start):
    def read(limit, workers):
        prefix = ["prlimit", f"--nofile={limit}"]
        return start({}, prefix, num_workers=workers, share=None).finish()

    with pytest.raises(TrainerError, match=r"(?=.*ulimit -n).*ower num_workers"):
        read(40, 8)
    assert_exact(read(1024, 8), 200)
    assert_exact(read(40, 1), 200)


def test_a_window_that_is_too_large_for_a_limit(start):
    def read(mebibytes=48, **options):
        # With a seed the window fills, though the trainer is alone.
        dataset, limited = (
            {"length": 400, "width": 1 << 15},
            ["prlimit", f"--fsize={mebibytes << 20}"],
        )
        return start(dataset, limited, seed=0, **options).finish()

    with pytest.raises(TrainerError, match=r"Lower window= .*, or raise `ulimit -f`"):
        read(share="large")
    assert_exact(read(window="4MiB"), 400)
    assert_exact(read(4096, share="raised"), 400)


def test_too_little_address_space(start):
    def read(spare_mebibytes, name, **options):
        trainer = start({"length": 1000, "width": 1 << 16}, seed=0, share=name, **options)
        trainer.answer()
        process = psutil.Process(trainer.pid)
        size = process.memory_info().vms + (spare_mebibytes << 20)
        process.rlimit(psutil.RLIMIT_AS, (size, size))
        return trainer.finish()

    with pytest.raises(TrainerError, match=r"Lower window=.*raise the memory limit \(`ulimit -v`"):
        read(400, "large")
    assert_exact(read(400, "lowered", window="16MiB"), 1000)
    assert_exact(read(4000, "raised"), 1000)
