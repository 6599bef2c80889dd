"""A large result is in memory once, however many jobs hold it."""

import gc
import os
import shutil
import time

import numpy as np
import psutil
import pytest
import torch
from cache_tools import disk_usage, packs

import harness
import potluck
from forked import together

SIZE = 1 << 27


def private_bytes():
    return psutil.Process().memory_full_info().uss


@pytest.mark.parametrize("version", [None, "1"])
@pytest.mark.parametrize("ones", [np.ones, torch.ones], ids=["array", "tensor"])
def test_jobs_that_start_together_load_it_once_and_each_may_write(ones, version, tally):
    def load():
        tally.add()
        # This is work, for which the others wait.
        while time.process_time() < 0.6:
            pass
        return {"images": ones(SIZE // 4, dtype=ones(1).dtype if ones is torch.ones else "f4")}

    def job(number, meet):
        torch.set_num_threads(1)
        before = private_bytes()
        images = potluck.cache(load, version=version)()["images"]
        images[: number + 1] = 0
        zeros = SIZE // 4 - int(np.count_nonzero(np.asarray(images)))
        meet()
        used = private_bytes() - before
        meet()
        return zeros, used < SIZE // 2

    assert together(job, 3) == [(1, True), (2, True), (3, True)]
    assert tally.take() == 1


def test_a_mapped_result_outlives_its_entry_and_a_fork(cache_dir):
    def ramp(number):
        return np.arange(1 << 20) + number

    cached = potluck.cache(ramp, version="1")
    for remove in (
        lambda: harness.potluck("cache", "clear"),
        lambda: potluck.cache(abs, limit="1 MiB").stats(),
        lambda: shutil.rmtree(cache_dir),
    ):
        held = [cached(1), cached(1)]
        remove()
        assert not packs(cache_dir)
        cached = potluck.cache(ramp, version="1", limit="1 GiB")
        cached(2)
        assert together(lambda *_, held=held: int(held[0][-1]), 1) == [1 << 20]
        assert all((array == ramp(1)).all() for array in held)


def test_a_result_takes_no_descriptor_and_its_mapping_ends_with_it(cache_dir):
    def mappings():
        return sum(str(cache_dir) in line for line in open("/proc/self/maps"))

    cached = potluck.cache(lambda: np.ones(1 << 17), version="1")
    cached()
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    held = [cached() for _ in range(100)]
    assert len(os.listdir("/proc/self/fd")) <= descriptors and mappings() == 100
    del held
    assert mappings() == 0


def test_small_entries_take_few_files_and_little_more_than_their_bytes(cache_dir):
    cached = potluck.cache(lambda number: np.full(32, number, np.int64))
    assert [cached(number)[0] for number in range(10_000)] == list(range(10_000))
    assert len(list(cache_dir.rglob("*"))) < 10 and disk_usage(cache_dir) < 1.5 * 256 * 10_000
