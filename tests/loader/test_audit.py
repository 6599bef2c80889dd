"""Jobs whose datasets look alike share only for as long as their samples are alike.

`SECRET` stands for all that no fingerprint sees, such as the content of a file.
"""

import builtins
import collections
import ctypes
import os
import random
import re
import time

import numpy as np
import pytest
import torch

from forked import in_step, noted, one_after_another, together
from harness import feeds, potluck
from potluck import DataLoader
from samples import ADMISSION, Samples, assert_exact, calls, one_pass, rows_of

Point = collections.namedtuple("Point", "x y")


def secret():
    return getattr(builtins, "".join(["SEC", "RET"]))


def set_secret(value):
    builtins.SECRET = value


class Hidden:
    """Each sample is what the job's secret function makes of its index."""

    def __init__(self, length=400):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return secret()(index)


class HiddenInBatches(Hidden):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def shared(dataset, **options):
    options = {"batch_size": 10, "shuffle": True, "num_workers": 1, "share": "s", **options}
    return DataLoader(dataset, **options)


def join_in_turn(loader, number, meet, count=2):
    for _ in one_after_another(number, meet, count):
        batches = iter(loader)
        first = next(batches)
    rest = list(batches)
    meet()
    return [first, *rest]


# Each kind of field, as it usually is and as it is where the two pipelines differ.
LEAVES = [
    (lambda r: r.randrange(100), lambda v: v + 1),
    (lambda r: r.random() + 1, lambda v: v * (1 + 1e-9)),
    (lambda r: str(r.random()), lambda v: v + " "),
    (lambda r: r.randbytes(8), lambda v: v[::-1] + b"."),
    (lambda r: np.full((3, 4), r.random(), "f4"), lambda v: v.astype("f8")),
    (lambda r: np.arange(6.0) + r.random(), lambda v: v.reshape(2, 3)),
    (lambda r: np.arange(r.randrange(1, 50)), lambda v: v[:-1]),
    (lambda r: torch.ones(50) + r.random(), lambda v: v + 1e-4 * (torch.arange(50) == 7)),
    (lambda r: torch.arange(9) + r.randrange(9), lambda v: v.flip(0)),
    (lambda r: [r.randrange(9) for _ in range(40)], lambda v: [*v[:-1], 10]),
    (lambda r: r.random(), lambda v: None),
]
NESTINGS = [
    lambda leaf, index: (index, leaf),
    lambda leaf, index: {"index": index, "inner": {"leaf": leaf}},
    lambda leaf, index: [Point(index, leaf)],
]


def pipeline_pair(seed):
    """Two sample functions that differ in one field, in one sample of ten or more."""
    rng = random.Random(seed)
    (make, change), nest = LEAVES[seed % len(LEAVES)], rng.choice(NESTINGS)
    rest = rng.randrange(10)
    shows = rng.choice([lambda index: index % 10 == rest, lambda _: random.random() < 0.1])

    def sample(differs, index):
        leaf, is_shown = make(random), shows(index)
        return nest(change(leaf) if differs and is_shown else leaf, index)

    options = rng.choice([{}, {}, {"num_workers": 0}, {"seed": 1}, {"fingerprint": "v1"}])
    return sample, rng.choice([Hidden, Hidden, HiddenInBatches]), options


@pytest.mark.lengthy
@pytest.mark.parametrize("seed", range(int(os.getenv("POTLUCK_PAIRS", "22"))))
def test_no_pair_of_different_pipelines_goes_on_sharing(seed):
    sample, kind, options = pipeline_pair(seed)

    def job(number, meet):
        set_secret(lambda index: sample(number == 1, index))
        loader = shared(kind(), collate_fn=len, **options)
        with noted() as warnings:
            assert sum(join_in_turn(loader, number, meet)) == 400
            # One pair in 848 is admitted, and then a later check has to part them.
            for _ in range(100):
                is_together = any(len(feed["trainers"]) > 1 for feed in feeds())
                meet()
                if not is_together:
                    break
                in_step(loader, meet)
        return is_together, warnings

    (is_together, first), (_, second) = together(job)
    assert not is_together and len(first) <= 1 and len(second) <= 1
    assert re.search(r"another sample.* of dataset\[\d+\]", " ".join(first + second))


def test_the_warning_names_the_field_and_status_gives_the_reason():
    def job(number, meet):
        set_secret(lambda index: {"index": index, "label": number})
        with noted() as warnings:
            loader = shared(Hidden())
            batches = join_in_turn(loader, number, meet)
        status = potluck("status")
        meet()
        assert {int(label) for batch in batches for label in batch["label"]} == {number}
        assert sorted(int(index) for batch in batches for index in batch["index"]) == [*range(400)]
        return warnings, status

    (first, status), (second, _) = together(job)
    assert re.search(r'sample\["label"\] of dataset\[\d+\] \(1 against 0\).* 0 rows', *second)
    assert len(first) == 1 and "the audit found other samples" in first[0]
    assert "the audit found other samples" in status


def test_jobs_that_were_turned_away_share_with_their_like():
    def job(number, meet):
        set_secret(lambda index: min(number, 1))
        with noted():
            loader = shared(Hidden())
            join_in_turn(loader, number, meet, 3)
            in_step(loader, meet)
        sizes = sorted(len(feed["trainers"]) for feed in feeds())
        meet()
        return sizes

    assert together(job, 3) == [[1, 2]] * 3


@pytest.mark.lengthy
def test_a_difference_that_begins_later_ends_the_sharing(tmp_path):
    # The feed would see Python's own test for the file.
    access = ctypes.CDLL(None).access

    def job(number, meet):
        set_secret(lambda index: int(number == 1 and not access(bytes(tmp_path / "changed"), 0)))
        loader = shared(Hidden(2000), batch_size=50)
        with noted() as warnings:
            in_step(loader, meet)
            in_step(loader, meet)
            (tmp_path / "changed").touch()
            for _ in range(10):
                last = in_step(loader, meet)
        return set(torch.cat(last).tolist()), warnings

    (first, first_warnings), (second, second_warnings) = together(job)
    assert (first, second) == ({0}, {1})
    counts = re.findall(r"received (\d+) rows", " ".join(first_warnings + second_warnings))
    assert len(counts) == 2 and sum(map(int, counts)) > 1000


def test_the_last_bit_of_a_float_is_no_difference():
    def job(number, meet):
        set_secret(lambda index: np.nextafter(np.float32(index + 1), np.float32(number * 1e9)))
        with noted() as warnings:
            loader = shared(Hidden())
            join_in_turn(loader, number, meet)
        return loader.stats().hits, warnings

    (_, first), (hits, second) = together(job)
    assert hits > 0 and first == second == []


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("vouched", "dtypes", "shares"),
    [(None, "dd", False), ("v1", "dd", True), ("v1", "df", False)],
)
def test_a_field_that_does_not_repeat(vouched, dtypes, shares):
    def job(number, meet):
        def sample(index):
            # The probe reads sample 0, which gives nothing away.
            noise = np.random.default_rng().random(3) if index else np.zeros(3)
            return {"index": index, "noise": noise.astype(dtypes[number])}

        set_secret(sample)
        with noted() as warnings:
            loader = shared(Hidden(), fingerprint=vouched)
            join_in_turn(loader, number, meet)
        return loader.stats().hits, warnings

    hits, warnings = together(job)[1]
    assert (hits > 0, warnings == []) == (shares, shares)
    assert shares or ("float32" if vouched else "differs between two tries") in warnings[0]


@pytest.mark.lengthy
@pytest.mark.parametrize("options", [{"shuffle": True}, {"shuffle": False}])
@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: torch.utils.data.ConcatDataset([it])])
def test_vouching_never_covers_the_indices(options, wrap):
    def job(number, meet):
        # The two differ in one place, which no audit would be sure to find.
        own = [*range(399), 399 + number]
        dataset = wrap(torch.utils.data.Subset(range(401), own))
        with noted():
            batches = in_step(shared(dataset, fingerprint="v1", **options), meet)
        return sorted(torch.cat(batches).tolist()) == own

    assert together(job) == [True, True]


class Held:
    def __init__(self):
        self.rows = [np.full(4, float(index)) for index in range(300)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def negate_in_place(samples):
    for sample in samples:
        sample[:] = -1
    return len(samples)


def test_a_collate_fn_that_edits_the_datasets_own_arrays_reaches_no_other_job():
    def job(number, meet):
        loader = shared(Held(), collate_fn=None if number else negate_in_place)
        for _ in one_after_another(number, meet):
            batches = list(loader)
        with noted() as warnings:
            batches += in_step(loader, meet) + in_step(loader, meet)
        return number and bool(torch.cat(batches).min() == 0), loader.stats().hits, warnings

    (_, hits, warnings), (is_clean, other_hits, other_warnings) = together(job)
    assert is_clean and hits + other_hits > 0 and warnings == other_warnings == []


class Steered(Samples):
    def collate(self, samples):
        self.width += 1
        return len(samples)


def test_a_collate_fn_that_steers_its_dataset_works_alone():
    dataset = Steered()
    with noted() as warnings:
        assert sum(shared(dataset, collate_fn=dataset.collate)) == 200
    assert len(warnings) == 1 and "dataset.width: 16 against 17" in warnings[0]


def test_two_loaders_of_one_job_never_get_the_same_copy():
    with shared(Samples()) as left, shared(Samples()) as right:
        pairs = [tuple(map(rows_of, pair)) for pair in zip(left, right, strict=True)]
        sides = [[row for pair in pairs for row in pair[side]] for side in range(2)]
        assert_exact([*sides, one_pass(left), one_pass(right)], 200)


@pytest.mark.lengthy
@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}, {"num_workers": 0}])
@pytest.mark.parametrize("fault", ["raise", "crash"])
def test_a_neighbours_failure_stays_with_the_neighbour(tmp_path, options, fault):
    def job(is_neighbour, meet):
        def sample(index):
            if is_neighbour and (tmp_path / "broken").exists():
                raise OSError("stale") if fault == "raise" else os._exit(1)
            time.sleep(0.0005)
            return index

        set_secret(sample)
        loader = shared(Hidden(), **({} if is_neighbour else options))
        in_step(loader, meet)
        (tmp_path / "broken").touch()
        passes = [] if is_neighbour else [torch.cat(list(loader)).tolist() for _ in range(2)]
        meet()
        return list(map(sorted, passes)), loader.stats().skipped

    assert together(job)[0] == ([[*range(400)]] * 2, 0)


def test_a_job_with_huge_batches_does_not_starve_a_small_one(tmp_path):
    def job(is_huge, meet):
        def sample(index):
            with open(tmp_path / "calls", "ab") as calls:
                calls.write(b".")
            time.sleep(0.002)
            return index

        set_secret(sample)
        loader = shared(Hidden(10**5), batch_size=512 if is_huge else 8, seed=is_huge)
        with noted():
            batches = iter(loader)
            next(batches)
            meet()
            before = (tmp_path / "calls").stat().st_size
            for _ in range(0 if is_huge else 40):
                next(batches)
        work = (tmp_path / "calls").stat().st_size - before
        meet()
        return work

    # The small job lends half the workers, so about half of the feed's work should be its own.
    assert together(job)[0] < 4 * 40 * 8


class Costly(Samples):
    def __getitem__(self, index):
        end = time.process_time() + 0.003
        while time.process_time() < end:
            pass
        return super().__getitem__(index)


@pytest.mark.lengthy
def test_eight_jobs_that_start_together_share_from_the_first_batch(tmp_path):
    def job(_, meet):
        loader = DataLoader(Costly(1024, folder=tmp_path), 64, True, num_workers=2, share="s")
        meet()
        indices = torch.cat([batch[0] for batch in loader])
        meet()
        return sorted(indices.tolist())

    assert together(job, 8) == [list(range(1024))] * 8
    # Beside its admission, each job makes a few rows for the probe and for later checks.
    assert calls(tmp_path) < 1.05 * 1024 + 8 * (ADMISSION + 16)
