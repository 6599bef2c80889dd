"""Jobs in containers, in Slurm's sandboxes and on old kernels."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from harness import TrainerError, assert_nothing_left, descendants, feeds, hubs, is_live, wait_until
from potluck._servers import daemon
from samples import assert_exact

pytestmark = pytest.mark.lengthy

UNSHARE = ["unshare", *["--map-root-user"] * (os.geteuid() != 0)]
# The shell is the container's first process, and everything in it ends with the shell.
CONTAINER = [*UNSHARE, "--pid", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; exit', "-"]
HERE = Path(__file__).parent
OLD_KERNEL = [sys.executable, HERE / "old_kernel.py"]
KERNELS = pytest.mark.parametrize("kernel", [[], OLD_KERNEL], ids=["pidfd", "no pidfd"])


def joined(*trainers):
    for trainer in trainers:
        trainer.read()
    assert [len(feed["trainers"]) for feed in feeds()] == [len(trainers)]
    return trainers


@KERNELS
def test_containers_share_and_go_on_when_the_one_with_the_hub_ends(start, kernel):
    first, *others = joined(*(start({}, kernel + inside) for inside in (CONTAINER, CONTAINER, [])))
    for trainer in (first, *others):
        assert_exact(trainer.finish(), 200)
    assert feeds()[0]["hits"] == 400
    others[0].read()
    (hub,) = hubs()
    first.kill()
    wait_until(lambda: hub not in hubs())
    for trainer in others:
        assert_exact(trainer.finish(3), 200)


@KERNELS
def test_a_stopped_hub_of_another_container_is_replaced_and_nobody_is_killed(start, kernel):
    _, second = joined(*(start({}, kernel + CONTAINER, persistent_workers=True) for _ in "ab"))
    (hub,) = hubs()
    before = descendants()
    os.kill(hub, signal.SIGSTOP)
    assert_exact(second.finish(3), 200)
    assert all(is_live(process) for process in before if process.pid != hub)


def test_without_pidfd_dead_workers_and_stopped_hubs_are_replaced(start):
    trainer = start({}, OLD_KERNEL, num_workers=2, persistent_workers=True)
    trainer.read()
    (hub,), (worker, _) = hubs(), trainer.workers()
    os.kill(worker, signal.SIGKILL)
    os.kill(hub, signal.SIGSTOP)
    assert_exact(trainer.finish(2), 200)
    assert hub not in hubs() and len(trainer.workers()) == 2
    assert trainer.log().count("was killed by signal 9") == 1
    stopped = psutil.Process(trainer.workers()[0])
    stopped.suspend()
    trainer.kill()
    assert_nothing_left()


def test_a_container_without_pidfd_works_once_it_has_mounted_proc(start):
    without_proc = [word for word in CONTAINER if word != "--mount-proc"]
    with pytest.raises(TrainerError, match="Mount /proc in the container"):
        start({}, OLD_KERNEL + without_proc).finish()
    assert_exact(start({}, OLD_KERNEL + CONTAINER).finish(), 200)


def test_a_server_closes_only_the_descriptors_that_are_open(tmp_path):
    script = """if True:
        import os, runpy, sys
        del os.closerange
        extra = os.dup2(os.open(os.devnull, os.O_RDONLY), 200)
        runpy.run_path(sys.argv[1])["detach"](sys.argv[2])
        print([n for n in range(300) if os.path.exists(f"/proc/self/fd/{n}")])
    """
    log = tmp_path / "log"
    subprocess.run([sys.executable, "-c", script, daemon.__file__, log], check=True)
    assert wait_until(log.read_text).strip() == "[0, 1, 2]"


def slurm_job(start, folder, job, private, directory=""):
    """A trainer whose `private` directories are mounted as by `job_container/tmpfs`."""
    sources = {"/var/tmp": folder / "common"}
    sources |= {place: folder / f"{job}/.{job}/{place.replace('/', '_')}" for place in private}
    script = ""
    for place, source in sources.items():
        source.mkdir(parents=True, exist_ok=True)
        # The checkout may itself be in the directory that is about to be covered.
        for kept in {HERE.parents[1], sys.prefix}:
            if (inner := os.path.relpath(kept, place))[:2] != "..":
                (source / inner).mkdir(parents=True, exist_ok=True)
                script += f"mount --bind '{kept}' '{source / inner}' && "
        script += f"mount --rbind '{source}' {place} && "
    prefix = [*UNSHARE, "--mount", "sh", "-c", script + 'exec "$@"', "-"]
    return start({}, prefix, {"POTLUCK_DIR": directory, "SLURM_JOB_ID": str(job)})


def test_slurm_jobs_with_a_private_tmp_find_each_other(start, tmp_path):
    first, second = (slurm_job(start, tmp_path, job, ["/tmp"]) for job in (41, 42))
    for trainer in (first, second):
        assert_exact(trainer.finish(), 200)
    assert second.stats().hits == 200
    assert len(list(tmp_path.glob("common/potluck-*/feed-*"))) == 1
    assert "POTLUCK_DIR" not in first.log()


def test_slurm_jobs_with_nothing_in_common_share_once_they_name_a_directory(start, tmp_path):
    def second_of_two(jobs, directory):
        for job in jobs:
            trainer = slurm_job(start, tmp_path, job, ["/tmp", "/var/tmp"], directory)
            assert_exact(trainer.finish(), 200)
        return trainer.stats().hits, trainer.log().count("Set POTLUCK_DIR in each to one directory")

    assert second_of_two((41, 42), "") == (0, 1)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        assert second_of_two((43, 44), directory) == (200, 0)
