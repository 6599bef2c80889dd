"""The cache in loaders' workers, and in the fingerprint of jobs that share."""

import json
import os
import random
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from cache_tools import FIRST_CHECKS, Ramps, disk_usage, entries, run

import harness
import potluck
from potluck._fingerprint import fingerprint

pytestmark = pytest.mark.lengthy

LOADERS = {"torch": torch.utils.data.DataLoader, "potluck": potluck.DataLoader}


def first_values(loader):
    return sorted(value for batch in loader for value in batch[:, 0].tolist())


class Noisy:
    def __init__(self, clean):
        self.clean = clean

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return self.clean[index][:1] + random.random() / 2


@pytest.mark.parametrize("make_loader", LOADERS.values(), ids=LOADERS)
def test_workers_share_entries_rechecks_and_counters(make_loader, tally):
    cached = potluck.cache(Ramps(tally))
    loader = make_loader(Noisy(cached), 10, shuffle=True, num_workers=2)
    passes = [first_values(loader) for _ in range(3)]
    assert all(list(map(int, values)) == list(range(200)) for values in passes)
    assert len(set(map(tuple, passes))) == 3
    stats = cached.stats()
    assert stats.hits >= 400 and stats.misses + stats.rechecks == tally.take()
    assert stats.misses < 230 and FIRST_CHECKS <= stats.rechecks <= FIRST_CHECKS + 4


@pytest.mark.parametrize("make_loader", LOADERS.values(), ids=LOADERS)
def test_a_worker_sees_a_new_epoch_and_refuses_randomness(make_loader, tally):
    cached = potluck.cache(Ramps(tally, length=20), version="1")
    loader = make_loader(cached, 10, num_workers=1)
    for cached.width in (3, 4):
        assert {batch.shape[1] for batch in loader} == {cached.width}
    with pytest.raises(ValueError, match="Noisy is random"):
        list(make_loader(potluck.cache(Noisy(cached)), 10, num_workers=1))


class ByWorker:
    def __init__(self, field):
        self.field = field

    def __len__(self):
        return 4

    def __getitem__(self, index):
        number = getattr(torch.utils.data.get_worker_info(), self.field)
        return np.random.default_rng(number).random()


@pytest.mark.parametrize("make_loader", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize(("field", "values"), [("seed", 2), ("num_workers", 1)])
def test_a_generator_with_the_workers_seed_is_not_frozen(make_loader, field, values):
    warnings.filterwarnings("ignore", ".* takes random numbers from the worker's seed")
    cached = potluck.cache(ByWorker(field), version="1")
    loader = make_loader(cached, 4, num_workers=1)
    assert len({batch[0].item() for _ in range(2) for batch in loader}) == values
    assert cached.stats().hits == 4 * (2 - values)


def test_a_spawned_worker_finds_the_trainers_entries_and_counters(tmp_path):
    source = """
        import torch
        @potluck.cache
        def double(index):
            return 2 * index
        class Rows:
            def __init__(self):
                self.rows = torch.arange(20)
            def __getitem__(self, index):
                return self.rows[index]
        class Both:
            def __init__(self):
                self.rows = potluck.cache(Rows())
            def __len__(self):
                return 20
            def __getitem__(self, index):
                return self.rows[index] + double(index)

        if __name__ == "__main__":
            both = Both()
            for workers, method in (0, None), (1, "spawn"):
                loader = torch.utils.data.DataLoader(
                    both, 20, num_workers=workers, multiprocessing_context=method
                )
                assert next(iter(loader)).tolist() == list(range(0, 60, 3))
            print(both.rows.stats().hits, double.stats().hits)
    """
    assert run(tmp_path / "job.py", source) == ("20 20", "")


def test_shuffled_epochs_over_twice_the_limit_hit_45_times_in_100(tally, cache_dir):
    cached = potluck.cache(Ramps(tally, width=25_000), limit=100 * 100_000)
    loader = torch.utils.data.DataLoader(cached, 10, shuffle=True, num_workers=2)
    for _ in range(5):
        assert first_values(loader) == list(range(200))
        assert disk_usage(cache_dir) <= 100 * 100_000
    assert cached.stats().hits >= 0.45 * 4 * 200


def test_a_fingerprint_does_not_depend_on_the_cache_or_its_use(tally, tmp_path):
    for version in (None, "1"):
        for wrap in (lambda it: it, lambda it: it.__getitem__):
            used = potluck.cache(wrap(Ramps(tally)), version=version)
            fresh = potluck.cache(
                wrap(Ramps(tally)), version=version, directory=tmp_path, limit="1g"
            )
            for _ in range(2):
                used(0) if callable(used) else used[0]
            found = fingerprint(Noisy(used))
            assert found == fingerprint(Noisy(fresh)) and not found.opaque
    variants = [(3, None), (4, None), (3, "1"), (4, "1"), (3, "2")]
    cached = [potluck.cache(Ramps(tally, width=w), version=version) for w, version in variants]
    assert len({fingerprint(dataset).digest for dataset in cached}) == len(variants)


def test_jobs_that_use_the_cache_still_share(tmp_path):
    source = """
        import random
        @potluck.cache
        def decode(index):
            return np.full(4, index)
        class Augmented:
            def __len__(self):
                return 100
            def __getitem__(self, index):
                return decode(index) + random.random()

        options = dict(shuffle=True, num_workers=1, share="s", output="numpy")
        with potluck.DataLoader(Augmented(), 10, **options) as loader:
            list(loader)
            if sys.argv[1] == "first":
                import subprocess
                subprocess.run([sys.executable, __file__, "second"], check=True)
            else:
                print(loader.stats().hits)
    """
    output, warnings = run(tmp_path / "job.py", source, "first")
    assert int(output) > 0 and "Warning" not in warnings


def test_the_command_lists_and_clears(tally, cache_dir, tmp_path):
    assert "is empty" in harness.potluck("cache") and not list(cache_dir.iterdir())

    def hostile():
        return 1

    hostile.__qualname__ = "a\x1b[2J"
    ramps = potluck.cache(Ramps(tally), version="1", limit="1GiB")
    assert [ramps[index % 3][0] for index in range(5)] == [0, 1, 2, 0, 1]
    assert potluck.cache(hostile)() == potluck.cache(abs)(-1) == 1
    listing = harness.potluck("cache")
    assert "of 1.0 GiB, 2 hits, 5 misses" in listing and r"a\u{1b}[2J" in listing
    functions = json.loads(harness.potluck("cache", "list", "--json"))["functions"]
    assert [(it["name"], it["entries"]) for it in functions[::2]] == [("abs", 1), ("Ramps", 3)]

    command = [sys.executable, "-m", "potluck", "cache", "clear", "abs", "nothing"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 1 and '"nothing"' in refused.stderr
    assert "Deleted 0" in harness.potluck("cache", "clear", "--directory", tmp_path)
    assert "Deleted 4" in harness.potluck("cache", "clear", "Ramps", functions[0]["id"][:8].upper())
    assert "Deleted 1" in harness.potluck("cache", "clear") and entries(cache_dir) == 0
    assert (ramps[0][0], ramps[0][0], tally.take()) == (0, 0, 4)


def test_the_command_clears_the_folder_of_the_earlier_format(cache_dir):
    old = cache_dir / f"v1-{os.geteuid()}"
    (old / "function").mkdir(parents=True)
    (old / "function/arguments").write_bytes(b"PLKCACHE" * 1000)
    assert "in an earlier format" in harness.potluck("cache", "clear") and not old.exists()


@pytest.mark.parametrize("make_loader", LOADERS.values(), ids=LOADERS)
def test_workers_publish_their_last_entries_as_they_end(make_loader, tally):
    dataset = Ramps(tally, length=40)
    dataset.table = np.zeros(4_000_000)
    loader = make_loader(potluck.cache(dataset, version="1"), 10, shuffle=True, num_workers=2)
    assert first_values(loader) == first_values(loader) == list(range(40))
    assert tally.take() == 40
