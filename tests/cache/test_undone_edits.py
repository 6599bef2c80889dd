"""An edit that the script takes back leaves no wrong entry, however large the function's data."""

import gc
import random
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from cache_tools import entries

import potluck
from compiled_readers import exists_in_c, read_in_c
from potluck._cache.identity import Identity
from potluck._cache.reruns import Rerun, Reruns

SIZE, EDITED = 200_000, range(1100, 1140)
TABLES = {
    "list": lambda: [0] * SIZE,
    "dict": lambda: dict.fromkeys(range(SIZE), 0),
    "array": lambda: np.zeros(SIZE),
    "strided array": lambda: np.zeros(2 * SIZE)[::-2],
    "tensor": lambda: torch.zeros(SIZE),
    "series": lambda: pd.Series(np.zeros(SIZE)),
}
CALLS_PER_RERUN = 25


def fill(table, value):
    # torch counts the edits that it makes itself, which would give these away.
    items = table.numpy() if torch.is_tensor(table) else table
    for row in EDITED:
        items[row] = value


@pytest.fixture
def cheap_calls(monkeypatch):
    """No call pays for a check, and each 25 of them run again, however fast the machine is."""
    monkeypatch.setattr(Reruns, "pays_for_check", lambda *_: False)
    monkeypatch.setattr(
        Reruns,
        "are_due_before",
        lambda self, digest: digest in self._waiting or len(self._waiting) == CALLS_PER_RERUN,
    )


@pytest.fixture
def dear_calls(monkeypatch):
    monkeypatch.setattr(Reruns, "pays_for_check", lambda *_: True)


@pytest.mark.parametrize("calls", ["dear_calls", "cheap_calls"])
@pytest.mark.parametrize("make_table", TABLES.values(), ids=TABLES)
def test_a_deep_edit_that_is_undone_leaves_no_wrong_entry(make_table, calls, request):
    request.getfixturevalue(calls)
    table = make_table()

    def read(index):
        return int(table[index + 1000])

    cached = potluck.cache(read, version="1")
    assert sum(map(cached, range(100))) == 0
    for first in range(100, 140, 4):
        fill(table, 7)
        assert [cached(index) for index in range(first, first + 4)] == [7] * 4
        fill(table, 0)
    assert sum(map(cached, range(140, 200))) == 0
    later = potluck.cache(read, version="1")
    assert sum(map(later, range(200))) == 0
    # The calls that wait are lost at each end of the edits, and at the end of the job.
    assert later.stats().hits >= 200 - len(EDITED) - 3 * CALLS_PER_RERUN


class Rows:
    def __init__(self, tally=None):
        self.table, self.tally = np.zeros(SIZE), tally

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return self.tally and self.tally.add(), int(self.table[index + 1000])

    @potluck.cache(version="1")
    def read(self, index, *, offset=0):
        return int(self.table[index + 1000]) + offset


@pytest.mark.parametrize("calls", ["dear_calls", "cheap_calls"])
@pytest.mark.parametrize("batch_size", [1, 20])
def test_so_does_one_between_two_batches(batch_size, calls, request):
    request.getfixturevalue(calls)
    dataset = Rows()
    loader = potluck.DataLoader(potluck.cache(dataset, version="1"), batch_size, collate_fn=list)
    for number, _ in enumerate(loader, 1):
        fill(dataset.table, 7 * (number * batch_size == 100))
    later = potluck.cache(dataset, version="1")
    assert sum(later[index][1] for index in range(200)) == 0 and later.stats().hits >= 125


def test_so_does_a_file_that_only_compiled_code_saw_come_and_go(tmp_path):
    root = tmp_path / "flags"
    (root / "empty").mkdir(parents=True)

    def is_flagged(index):
        return exists_in_c(f"{root}/empty/{index}")

    cached = potluck.cache(is_flagged, version="1")
    for index in range(10):
        (root / f"empty/{index}").touch() if index % 2 else None
        assert cached(index) == index % 2
        (root / f"empty/{index}").unlink(missing_ok=True)
    assert not any(map(potluck.cache(is_flagged, version="1"), range(10)))


@pytest.mark.parametrize("swapped", ["folder", "link to a folder", "link to a file"])
def test_so_does_a_part_of_a_path_that_is_swapped_out_and_back(swapped, tmp_path, monkeypatch):
    monkeypatch.setattr(Identity, "longest_delay", lambda _: 10**12)
    for name in ("0", "1", "many"):
        (tmp_path / name / "labels").mkdir(parents=True)
        (tmp_path / name / "labels/last").write_text(name)
    # The quick look covers only some of so many files, and not the last.
    paths = [str(tmp_path / f"many/{number}") for number in range(100)]
    for path in paths:
        Path(path).write_text("0")
    part, other = tmp_path / "used", tmp_path / "unused"
    within = "labels/last" if swapped == "link to a file" else ""
    for place, name in [(part, "0"), (other, "1")]:
        target = tmp_path / name / within
        target.rename(place) if swapped == "folder" else place.symlink_to(target)
    paths.append(str(part if within else part / "labels/last"))

    def swap():
        for old, new in [(part, tmp_path / "aside"), (other, part), (tmp_path / "aside", other)]:
            old.rename(new)

    def label(number):
        return int(read_in_c(paths[-1]))

    cached = potluck.cache(label, version="1")
    assert [cached(0), cached(1), cached(2), cached(0)] == [0] * 4
    swap()
    assert cached(3) == 1
    swap()
    assert cached.stats().hits == 1
    assert potluck.cache(label, version="1")(3) == 0


def test_a_dear_call_runs_once(dear_calls, tally, cache_dir):
    cached = potluck.cache(Rows(tally), version="1")
    [cached[index % 200] for index in range(400)]
    assert (tally.take(), entries(cache_dir)) == (200, 200)


def test_most_checks_of_a_network_need_no_fingerprint(dear_calls, monkeypatch):
    taken, take = [], Identity._fingerprint
    monkeypatch.setattr(Identity, "_fingerprint", lambda *given: taken.append(1) or take(*given))
    layout = torch.channels_last
    network = torch.nn.Conv2d(512, 512, 2).requires_grad_(False).to(memory_format=layout)

    def encode(shade):
        return network(torch.full((1, 512, 2, 2), shade / 9).to(memory_format=layout))

    cached = potluck.cache(encode, version="1")
    [cached(shade) for shade in range(40)]
    assert len(taken) < 10
    weights = network.weight.numpy()
    before, weights[7, 7] = weights[7, 7].copy(), 1
    cached(40)
    weights[7, 7] = before
    assert torch.equal(potluck.cache(encode, version="1")(40), encode(40))


def test_a_cheap_call_runs_twice_and_counts_as_one_miss(cheap_calls, tally, cache_dir):
    cached = potluck.cache(Rows(tally), version="1")
    [cached[index % 200] for index in range(400)]
    assert (tally.take(), entries(cache_dir), cached.stats().misses) == (400, 200, 200)


def test_the_last_calls_of_an_epoch_are_stored_when_one_comes_again(cheap_calls):
    cached = potluck.cache(Rows(), version="1")
    [cached[index % 10] for index in range(30)]
    assert cached.stats().misses == 10


def test_checks_take_a_bounded_share_of_the_time():
    """In virtual time: a check takes 50 ms, and a call from 0.1 ms to a second."""
    check, calls = 50_000_000, 50_000
    for call in (10**power for power in range(5, 10)):
        reruns, spent = Reruns(), 0
        for number in range(calls):
            digest = b"%d" % number
            if reruns.are_due_before(digest):
                spent += call * len(reruns.take(b"")) + 2 * check
                reruns.note_check(check), reruns.note_check(check)
                reruns.forgive_debt()
            if reruns.pays_for_check(call):
                reruns.note_check(check)
                spent += check
            else:
                reruns.add(Rerun(b"", digest, (), (), {}, False), call)
            spent += call
        assert spent <= (2.4 if 2 * call < check else 1 + check / call) * calls * call + 2e9, call


def test_calls_run_again_before_their_arguments_take_much_memory():
    reruns, pixels = Reruns(), np.zeros(10 << 20, np.uint8)
    reruns.note_check(10**9)
    for number in range(7):
        assert not reruns.are_due_before(b"new")
        reruns.add(Rerun(b"", b"%d" % number, ({"image": pixels},), (), {}, False), 1)
    assert reruns.are_due_before(b"new")


def test_no_call_runs_twice_while_the_cache_is_full(cheap_calls, tally):
    table = np.zeros(SIZE)
    cached = potluck.cache(
        lambda index: (tally.add(), table[:10_000] + index), version="1", limit="1 MiB"
    )
    [cached(index) for index in range(100)]
    tally.take()
    [cached(index) for index in range(100, 200)]
    assert tally.take() == 100


def test_a_second_run_leaves_the_generators_alone(cheap_calls):
    table = np.zeros(SIZE)

    def noisy(index):
        return table[index] + (0 if index % 2 else random.seed(index) or random.random())

    def run(function):
        # The odd calls set no seed, so they would show one that a second run has left.
        return [(function(index), random.random()) for index in [*range(10), 1, *range(10)]]

    cached = potluck.cache(noisy, version="1")
    assert run(cached) == run(noisy) and cached.stats().hits == 11


def test_a_second_run_that_fails_is_not_the_scripts_error(cheap_calls):
    table = np.ones(SIZE, int)
    table[1100] = 0
    cached = potluck.cache(lambda index: 1 // int(table[index + 1000]), version="1")
    assert cached(0) == 1
    table[1100] = 1
    assert cached(100) == 1
    table[1100] = 0
    assert sum(map(cached, range(1, 100))) == 99
    with pytest.raises(ZeroDivisionError):
        cached(100)


def test_a_second_run_gets_the_arguments_as_they_were(cheap_calls):
    table = np.zeros(SIZE)
    cached = potluck.cache(lambda row, pixels: table[row["at"]] + pixels.sum(), version="1")
    reused = np.zeros(4)
    for _ in range(2):
        for index in range(50):
            row, reused[:] = {"at": index}, index
            row["sum"] = cached(row, reused if index % 2 else reused.copy())
            assert row["sum"] == 4 * index
    assert cached.stats().hits >= 25


def test_calls_that_wait_do_not_keep_their_instance_alive(cheap_calls):
    dataset = Rows()
    for _ in range(2):
        assert [dataset.read(index, offset=index) for index in range(50)] == [*range(50)]
    assert Rows.read.stats().hits == 50 and dataset.read(50) == 0
    reference = weakref.ref(dataset)
    del dataset
    gc.collect()
    assert reference() is None
