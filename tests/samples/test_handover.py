"""A large batch with one reader is not copied, and is the trainer's own all the same."""

import gc
import multiprocessing
import os

import numpy as np
import psutil
import pytest
import torch

from forked import together
from harness import wait_until
from potluck import DataLoader

VALUES = 80_000


class Filled:
    def __init__(self, length, values=VALUES):
        self.length, self.values = length, values

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((self.values,), index, dtype=torch.int32), index


def is_shared_memory(tensor):
    with open("/proc/self/maps") as maps:
        for span, access, *_ in map(str.split, maps):
            start, end = (int(edge, 16) for edge in span.split("-"))
            if start <= tensor.data_ptr() < end:
                return access.endswith("s")


def is_whole(batch):
    values, labels = batch
    return bool((values == torch.as_tensor(labels).unsqueeze(-1)).all())


def shared_bytes():
    """The pages that the arenas of this process hold."""
    files = {}
    for entry in os.scandir("/proc/self/fd"):
        if entry.is_file() and os.readlink(entry).startswith("/memfd:"):
            files[entry.stat().st_ino] = 512 * entry.stat().st_blocks
    return sum(files.values())


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"batch_size": None}])
def test_a_batch_is_not_copied_and_outlives_everything(options):
    loader = DataLoader(Filled(48), num_workers=2, **options)
    batches = iter(loader)
    kept = [next(batches)]
    assert is_shared_memory(kept[0][0])
    kept[0][0].add_(1)
    kept += batches
    del loader, batches
    gc.collect()
    assert all(map(is_whole, DataLoader(Filled(48), num_workers=2, **options)))
    kept[0][0].sub_(1)
    assert all(map(is_whole, kept)) and not any(is_shared_memory(values) for values, _ in kept)


def test_a_batch_that_others_may_read_is_copied():
    with DataLoader(Filled(8), 4, num_workers=1, share="s") as loader:
        assert [is_shared_memory(values) for values, _ in loader] == [False, False]


def test_a_forked_child_has_a_copy_of_its_own():
    def child():
        parent_has_gone_on.wait(60)
        was_whole = np.array_equal(values, np.full(values.shape, 0))
        values[:] = -1
        os._exit(not was_whole)

    batches = iter(DataLoader(Filled(64), None, num_workers=1))
    values = next(batches)[0].numpy()
    parent_has_gone_on = multiprocessing.Event()
    process = multiprocessing.Process(target=child)
    process.start()
    values[:] = 7
    assert all(map(is_whole, batches))
    parent_has_gone_on.set()
    process.join()
    assert process.exitcode == 0 and (values == 7).all()


@pytest.mark.lengthy
def test_kept_batches_survive_when_the_arena_gives_pages_back():
    with DataLoader(Filled(96), 4, num_workers=2, persistent_workers=True) as loader:
        kept = list(loader)
        most = shared_bytes()
        del kept[12:]
        wait_until(lambda: shared_bytes() < most / 2)
        assert all(map(is_whole, kept))


def test_thousands_of_kept_batches_take_no_descriptors():
    def job(*_):
        process, kept = psutil.Process(), []
        for batch in DataLoader(Filled(2000, 66_000), None, num_workers=2):
            kept.append(batch)
            if len(kept) in (10, 1990):
                counts.append(process.num_fds())
        return all(map(is_whole, kept)), counts[1] - counts[0]

    counts = []
    assert together(job, 1) == [(True, 0)]


def test_keeping_a_small_part_does_not_keep_the_rest():
    class WithMask(Filled):
        def __getitem__(self, index):
            return *super().__getitem__(index), torch.full((VALUES,), index, dtype=torch.int32)

    def job(*_):
        kept, most = [], 0
        for _, label, mask in DataLoader(WithMask(200, 10 * VALUES), None, num_workers=1):
            kept.append((mask, label))
            most = max(most, shared_bytes())
        return all(map(is_whole, kept)), most < 50 * 11 * 4 * VALUES

    assert together(job, 1) == [(True, True)]
