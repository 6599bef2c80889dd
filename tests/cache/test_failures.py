"""No fault of the cache breaks a run, and no other user gets in."""

import contextlib
import os
import random
import shutil
import signal

import numpy as np
import pytest
from cache_tools import Ramps, disk_usage, entries, finish, packs, run, running

import potluck
from harness import NOBODY, as_nobody, needs_root, wait_until

WRITER = """
    @potluck.cache(version="1", limit=int(sys.argv[1]))
    def block(index):
        return np.full(50_000, index, np.int32)

    print("ready", flush=True)
    for index in range(int(sys.argv[2]), int(sys.argv[3])):
        assert (block(index) == index).all()
    print(block.stats().hits)
"""


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data.rstrip(b"\0")) // 2] ^= 1
    path.write_bytes(data)


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "cut short": lambda path: os.truncate(path, len(path.read_bytes().rstrip(b"\0")) // 2),
    "empty": lambda path: os.truncate(path, 0),
    "zeros": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "in another order": lambda path: path.write_bytes(path.read_bytes()[12:] + bytes(12)),
    "a pipe": replace_with_pipe,
    "deleted": os.remove,
}


@pytest.mark.parametrize("width", [1000, 100_000], ids=["read", "mapped"])
@pytest.mark.parametrize("suffix", [".pack", ".index"])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_replaced(damage, suffix, width, tally, cache_dir):
    def calls_in_a_pass(cached):
        assert all((cached[index] == np.arange(width) + index).all() for index in range(4))
        return tally.take()

    running_job = potluck.cache(Ramps(tally, width=width), version="1")
    assert (calls_in_a_pass(running_job), calls_in_a_pass(running_job)) == (4, 0)
    [pack] = packs(cache_dir)
    damage(pack.with_suffix(suffix))
    # Another limit gives it a store of its own, which has not read the index before.
    later_job = potluck.cache(Ramps(tally, width=width), version="1", limit="9 GiB")
    assert calls_in_a_pass(running_job) + calls_in_a_pass(later_job) > 0
    assert (calls_in_a_pass(running_job), calls_in_a_pass(later_job)) == (0, 0)


def test_the_directory_may_be_deleted_under_a_job(tally, cache_dir):
    cached = potluck.cache(Ramps(tally), version="1")
    cached[0]
    shutil.rmtree(cache_dir)
    assert [cached[0][0], cached[0][0], tally.take()] == [0, 0, 2]


def test_the_limit_holds_through_kills_and_the_cache_opens_whole(tmp_path, cache_dir):
    script, limit, draw = tmp_path / "job.py", 40_000_000, random.Random(0)
    for round_number in range(3):
        with contextlib.ExitStack() as stack:
            starts = [100 * round_number, 100 * round_number + 50]
            jobs = [stack.enter_context(running(script, WRITER, limit, at, 10**6)) for at in starts]
            wanted = 60 * round_number + draw.randrange(20, 60)
            wait_until(lambda wanted=wanted: entries(cache_dir) >= wanted)
            assert [job.poll() for job in jobs] == [None, None]
        assert disk_usage(cache_dir) <= limit
    stored = entries(cache_dir)
    output, warnings = run(script, WRITER, limit, 0, 500)
    assert (output.split(), "Warning" in warnings) == (["ready", str(stored)], False)
    assert 0.95 * limit <= disk_usage(cache_dir) <= limit


def test_a_later_job_goes_on_in_the_pack_of_a_dead_writer(tmp_path, cache_dir):
    source = WRITER + "    os._exit(0)"
    for first in range(0, 12, 3):
        run(tmp_path / "job.py", source, 10**9, first, first + 3)
    assert (len(packs(cache_dir)), entries(cache_dir)) == (1, 12)


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_a_job_that_halts_inside_a_call_holds_up_nobody(fault, tmp_path):
    source = """
        @potluck.cache(version="1")
        def load(index):
            print("inside", flush=True)
            os.kill(os.getpid(), int(sys.argv[1]))
            return index
        print(load(7), load(7))
    """
    with running(tmp_path / "job.py", source, int(fault)) as halted:
        assert halted.stdout.readline() == "inside\n"
        assert run(tmp_path / "job.py", source, 0) == ("inside\n7 7", "")


def test_jobs_that_ask_in_the_same_order_compute_each_result_about_once(tmp_path, tally):
    source = """
        import time
        @potluck.cache(version="1")
        def load(index):
            with open(sys.argv[1], "ab") as tally:
                tally.write(b".")
            time.sleep(0.005)
            return index
        load(-int(sys.argv[2]))
        while os.path.getsize(sys.argv[1]) < 3:
            time.sleep(0.001)
        assert list(map(load, range(100))) == list(range(100))
    """
    with contextlib.ExitStack() as stack:
        started = (running(tmp_path / "job.py", source, tally.path, number) for number in (1, 2, 3))
        for job in [stack.enter_context(each) for each in started]:
            finish(job)
    assert 103 <= tally.take() < 150


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("cat /dev/zero > $0/filler", "disk is full"), ("mount -o remount,ro $0", "Read-only")],
)
def test_a_full_or_read_only_disk_gives_one_warning(fault, cause, tmp_path, cache_dir):
    """The job runs twice on a small disk of its own, before and after the fault."""
    steps = f'mount -t tmpfs -o size=8m tmpfs $0 && "$@" 5 && {{ {fault}; "$@" 50; }}'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", steps, cache_dir]
    output, warnings = run(tmp_path / "job.py", WRITER, 10**9, 0, prefix=prefix)
    assert output.split() == ["ready", "0", "ready", "5"]
    assert warnings.count("UserWarning") == 1 and cause in warnings


def test_a_directory_that_cannot_be_made_gives_one_warning(tally):
    cached = potluck.cache(Ramps(tally), directory=f"{tally.path}/cache")
    with pytest.warns(UserWarning, match="cannot be written: Not a directory") as caught:
        assert [cached[index][0] for index in (0, 1, 0)] == [0, 1, 0]
    assert len(caught) == 1 and cached.stats().size_bytes == 0


@needs_root
def test_another_user_can_neither_read_nor_plant_entries(cache_dir):
    cache_dir.chmod(0o1777)
    previous = os.umask(0)
    try:
        assert potluck.cache(lambda: os.geteuid(), version="1")() == 0
    finally:
        os.umask(previous)
    [entry] = packs(cache_dir)
    with as_nobody():
        for attempt in (entry.read_bytes, entry.with_name("planted").touch):
            with pytest.raises(PermissionError):
                attempt()
        assert potluck.cache(lambda: os.geteuid(), version="1")() == NOBODY
    assert entries(cache_dir) == 2


@needs_root
@pytest.mark.parametrize("fault", ["owner", "mode", "link"])
def test_a_folder_that_others_control_is_not_used(fault, tally, cache_dir):
    potluck.cache(Ramps(tally), version="1")[0]
    [root] = cache_dir.iterdir()
    if fault == "owner":
        os.chown(root, NOBODY, NOBODY)
    elif fault == "mode":
        root.chmod(0o777)
    else:
        root.symlink_to(root.rename(cache_dir / "elsewhere"))
    with pytest.warns(UserWarning, match="cannot be written"):
        potluck.cache(Ramps(tally), version="1")[0]
    assert tally.take() == 2
