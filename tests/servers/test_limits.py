"""CPU and memory limits, read from cgroup files that are mounted over the real ones."""

import os
import subprocess
import sys

import psutil
import pytest

from harness import require_namespaces
from potluck import _native

MIB = 1 << 20
CPUS, MEMORY = len(os.sched_getaffinity(0)), psutil.virtual_memory().total
V2 = "0::/job/step", "1 1 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw"
V1 = (
    "3:memory:/job/step\n2:cpu,cpuacct:/job/step\n1:pids:/other",
    "1 1 0:1 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "2 1 0:2 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct",
)
V1_CONTAINER = V1[0], V1[1].replace(" / ", " /job ")
V1_UNLIMITED = 9223372036854771712


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


CASES = {
    "v2 without limits": (
        V2,
        {"job/step/memory.max": "max", "job/step/cpu.max": "max 100000"},
        [CPUS, MEMORY],
    ),
    "v2": (V2, {"job/step/memory.high": MIB, "job/step/cpu.max": "50000 100000"}, [1, MIB]),
    "v2 nested": (
        V2,
        {
            "job/memory.max": MIB,
            "job/cpu.max": "100000 100000",
            "job/step/memory.max": 2 * MIB,
            "job/step/cpu.max": "max 100000",
        },
        [1, MIB],
    ),
    "v1 without limits": (
        V1,
        {"memory/job/step/memory.limit_in_bytes": V1_UNLIMITED, **quota("cpu/job/step", -1)},
        [CPUS, MEMORY],
    ),
    "v1 nested": (
        V1,
        {
            "memory/other/memory.limit_in_bytes": 1,
            "memory/job/memory.limit_in_bytes": MIB,
            "memory/job/step/memory.limit_in_bytes": V1_UNLIMITED,
            **quota("cpu/job", 100000),
            **quota("cpu/job/step", -1),
        },
        [1, MIB],
    ),
    "v1 in a container": (
        V1_CONTAINER,
        {"memory/step/memory.limit_in_bytes": MIB, **quota("cpu/step", 100000)},
        [1, MIB],
    ),
    "no cgroups": (("", ""), {}, [CPUS, MEMORY]),
}


@pytest.mark.parametrize("case", CASES)
def test_cgroups(case, tmp_path):
    require_namespaces("--mount")
    (groups, mounts), files, expected = CASES[case]
    (tmp_path / "cgroup").write_text(groups)
    (tmp_path / "mountinfo").write_text(mounts)
    for name, value in {"job/step/cgroup.controllers": "", **files}.items():
        path = tmp_path / "tree" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")
    setup = (
        "mount --rbind tree /sys/fs/cgroup && mount --bind cgroup /proc/$$/cgroup && "
        'mount --bind mountinfo /proc/$$/mountinfo && exec "$@"'
    )
    code = "from potluck._native import cpus, memory_bytes; print(cpus(), memory_bytes())"
    command = ["unshare", "-rm", "sh", "-c", setup, "sh", sys.executable, "-c", code]
    assert list(map(int, subprocess.check_output(command, cwd=tmp_path).split())) == expected


def test_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert _native.cpus() == 1
    finally:
        os.sched_setaffinity(0, allowed)
