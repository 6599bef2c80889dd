"""No change of code, settings or files leaves an old result in use."""

import argparse
import functools
import importlib
import os
import random
import socket
import sys
import time
import types

import numpy as np
import pytest
import torch
from cache_tools import FIRST_CHECKS, Ramps, entries, run, trusted

import potluck

STRENGTH = 1
CONFIG = {"augment": {"strength": 1}}


@functools.lru_cache
def settings():
    return types.SimpleNamespace(strength=1)


def number_from(variable):
    return int(os.environ[variable])


class Settings:
    """Index `n` reads a setting that is kept in the `n`th way."""

    shared = 1

    def __init__(self):
        self.own = 1
        self.options = argparse.Namespace(strength=1, learning_rate=0.1)
        self.labels, self.array, self.tensor = [1] * 1000, np.ones(5000), torch.ones(10**5)
        self.order, self.pixels = [1] * 9000 + [2] * 9000, np.ones((300, 300)).T
        self.rows = [{"strength": 1} for _ in range(100)]

    def __getitem__(self, index):
        ways = [STRENGTH, CONFIG["augment"]["strength"], settings().strength]
        ways += [number_from("STRENGTH"), self.shared, self.own, self.options.strength]
        ways += [self.labels[-1], self.array[-1], self.tensor[-1], self.rows[-1]["strength"]]
        return int([*ways, self.order[0], self.pixels[0, 0], self.method()][index])

    def method(self):
        return 1


def test_a_setting_that_changes_between_two_calls_is_seen_at_once(monkeypatch):
    monkeypatch.setenv("STRENGTH", "1")
    dataset = Settings()
    changes = [
        lambda: monkeypatch.setitem(globals(), "STRENGTH", 2),
        lambda: monkeypatch.setitem(CONFIG["augment"], "strength", 2),
        lambda: monkeypatch.setattr(settings(), "strength", 2),
        lambda: monkeypatch.setenv("STRENGTH", "2"),
        lambda: monkeypatch.setattr(Settings, "shared", 2),
        lambda: setattr(dataset, "own", 2),
        lambda: setattr(dataset.options, "strength", 2),
        lambda: dataset.labels.__setitem__(-1, 2),
        lambda: dataset.array.fill(2),
        lambda: dataset.tensor.add_(1),
        lambda: dataset.rows[-1].update(strength=2),
        lambda: dataset.order.reverse(),
        lambda: np.add(dataset.pixels, 1, out=dataset.pixels),
        lambda: monkeypatch.setattr(Settings, "method", lambda self: 2),
    ]
    cached = potluck.cache(dataset)
    for way, change in enumerate(changes):
        assert trusted(cached.__getitem__, way) == 1
        change()
        assert cached[way] == 2, way


JOB = """
    import functools, types
    @functools.lru_cache
    def settings():
        return types.SimpleNamespace(strength=0)
    def number_from(variable):
        return int(os.environ[variable])

    @potluck.cache
    def from_cached_settings(index):
        return settings().strength
    @potluck.cache
    def from_lazy_import(index):
        from project.augment import STRENGTH
        return STRENGTH
    @potluck.cache
    def from_environment(index):
        return number_from("STRENGTH")
    @potluck.cache
    def from_code(index):
        return helper()
    def helper():
        return {strength}

    settings().strength = {strength}
    for function in from_cached_settings, from_lazy_import, from_environment, from_code:
        print(*{{function(index) for index in range(100)}}, function.stats().hits)
"""


def test_a_job_gets_the_entries_of_its_own_settings_and_no_others(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/__init__.py").touch()
    for strength, hits in [(1, 0), (2, 0), (1, 100)]:
        (tmp_path / "project/augment.py").write_text(f"STRENGTH = {strength}")
        source = JOB.format(strength=strength)
        output, warnings = run(tmp_path / "job.py", source, STRENGTH=str(strength))
        assert (output.splitlines(), warnings) == ([f"{strength} {hits}"] * 4, "")


def test_a_lazily_imported_setting_may_change_later(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("STRENGTH = 1")
    monkeypatch.syspath_prepend(tmp_path)

    @potluck.cache
    def strength():
        import late_settings

        return late_settings.STRENGTH

    assert trusted(strength) == 1
    importlib.import_module("late_settings").STRENGTH = 2
    assert strength() == 2
    del sys.modules["late_settings"]


class Configured:
    def __init__(self, **options):
        self.options = argparse.Namespace(**options)

    def __getitem__(self, index):
        return self.options.size


def test_trials_that_differ_in_what_is_never_read_share_entries():
    trials = [
        Configured(size=1, rate=0.1),
        Configured(size=1, rate=0.2),
        Configured(size=2, rate=0.2),
    ]
    cached = list(map(potluck.cache, trials))
    assert [(dataset[0], dataset.stats().hits) for dataset in cached] == [(1, 0), (1, 1), (2, 0)]


def test_a_change_deep_in_a_large_array_is_found_and_leaves_no_wrong_entry():
    labels = np.zeros(10**5)
    cached = potluck.cache(lambda index: labels[index])
    trusted(cached, 0)
    labels[:2] = 1
    assert cached(1) == 1
    deadline = time.monotonic() + 60
    while cached(0) == 0:
        assert time.monotonic() < deadline
    labels[:] = 0
    assert potluck.cache(cached.__wrapped__)(1) == 0


def test_a_function_may_count_its_calls_and_open_things():
    class Lazy:
        calls, table = 0, None

        def __getitem__(self, index):
            self.calls += 1
            self.table = self.table or list(range(10))
            return self.table[index]

    cached = potluck.cache(Lazy())
    assert [cached[index % 10] for index in range(100)] == [*range(10)] * 10
    assert cached.stats().misses == 10


def read_in_c(path):
    """Reads a file in a way that Python's audit events do not show."""
    import ctypes

    libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(16)
    descriptor = libc.open(os.fsencode(path), os.O_RDONLY)
    libc.read(descriptor, buffer, 15)
    libc.close(descriptor)
    return buffer.value.decode()


def readers(path):
    inner = potluck.cache(lambda: path.read_text(), version="inner")
    return {
        "named": (read_in_c, str(path)),
        "named in a dict": (lambda row: read_in_c(row["image"][0]), {"image": [path]}),
        "named in an object": (lambda row: read_in_c(row.path), types.SimpleNamespace(path=path)),
        "opened": (lambda _: path.read_text(), 0),
        "opened by NumPy": (lambda _: np.fromfile(path, np.uint8).tobytes().decode(), 0),
        "opened by an inner call": (lambda _: inner(), 0),
    }


@pytest.mark.parametrize("way", readers(None))
def test_a_changed_file_is_a_miss_even_with_its_old_size_and_time(way, tmp_path):
    path = tmp_path / "sample.txt"
    path.write_text("old")
    function, argument = readers(path)[way]
    function(argument)
    cached = potluck.cache(function, version="1")
    assert cached(argument) == cached(argument) == "old"
    before = path.stat()
    path.write_text("new")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached(argument) == cached(argument) == "new"
    assert cached.stats().hits == 2


def test_a_file_that_appears_is_a_change(tmp_path):
    listing = potluck.cache(lambda: sorted(path.name for path in tmp_path.glob("*")), version="1")
    exists = potluck.cache(os.path.exists, version="1")
    assert (listing(), exists(tmp_path / "a")) == ([], False)
    (tmp_path / "a").touch()
    assert (listing(), exists(tmp_path / "a")) == (["a"], True)


def test_a_relative_path_follows_the_working_directory(tmp_path, monkeypatch):
    cached = potluck.cache(read_in_c, version="1")
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "sample").write_text(name)
        monkeypatch.chdir(tmp_path / name)
        assert cached("sample") == name


def test_a_file_that_is_loaded_on_first_use_counts_for_later_calls(tmp_path):
    class Words:
        def __init__(self):
            self.path, self.words = tmp_path / "words", None

        def __getitem__(self, index):
            self.words = self.words or self.path.read_text().split()
            return self.words[index]

    for text in ("a b c", "x y z"):
        (tmp_path / "words").write_text(text)
        cached = potluck.cache(Words(), version="1")
        order = [0, 1, 2] if text == "a b c" else [2, 1, 0]
        assert [cached[index] for index in order] == [text.split()[index] for index in order]


def test_rechecks_are_the_first_64_hits_and_then_under_one_in_a_hundred(tally):
    cached = potluck.cache(Ramps(tally, width=1))
    for _ in range(1 + FIRST_CHECKS):
        cached[0]
    assert tally.take() == 1 + FIRST_CHECKS
    for _ in range(3000):
        cached[0]
    assert 1 <= tally.take() <= 30


def test_a_change_that_nothing_tracks_is_caught_by_a_recheck(tmp_path, cache_dir):
    def load(index):
        return index, read_in_c(f"{tmp_path}/hidden")

    (tmp_path / "hidden").write_text("old")
    assert len(list(map(potluck.cache(load), range(100)))) == len(entries(cache_dir))
    (tmp_path / "hidden").write_text("new")
    with pytest.warns(UserWarning, match=r"load no longer gives .*result\[1\]") as caught:
        assert {text for _, text in map(potluck.cache(load), range(100))} == {"new"}
    assert len(caught) == 1 and entries(cache_dir) == []


def test_a_recheck_allows_for_the_last_bit_of_a_float(tally):
    def roughly():
        tally.add()
        return np.float32(1) + np.finfo("f4").eps * (os.path.getsize(tally.path) % 2)

    cached = potluck.cache(roughly)
    assert len({cached(), cached()}) == 2 and cached.stats().rechecks == 1


def test_a_version_stands_for_the_code_but_not_for_the_data(tally):
    def load(number):
        return 1

    first = potluck.cache(load, version="1")

    def load(number):
        return 2

    same, next_one = (potluck.cache(load, version=version) for version in ("1", "2"))
    assert (first(0), same(0), next_one(0), same.stats().rechecks) == (1, 1, 2, 0)
    splits = [potluck.cache(Ramps(tally, width=width), version="1") for width in (3, 4)]
    assert [len(split[0]) for split in splits] == [3, 4]


def test_an_opaque_function_is_cached_only_with_a_version():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        cached = potluck.cache(lambda: ours.family)
        with pytest.warns(UserWarning, match="is not cached: .*ours is a socket.*version="):
            assert cached() == cached()
        vouched = potluck.cache(cached.__wrapped__, version="1")
        assert vouched() == vouched()
    assert (cached.stats().hits, vouched.stats().hits) == (0, 1)


class Holding:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self):
        self.generator = self.generator or np.random.default_rng(0)
        return self.generator.random()


RANDOM = {
    "python": lambda: random.random(),
    "numpy": lambda: np.random.rand(3),
    "torch": lambda: torch.rand(3),
    "a coin": lambda: random.random() < 0.5,
    "dropout": lambda: torch.nn.functional.dropout(torch.ones(50)),
    "a held generator": Holding(np.random.default_rng(0)),
    "a held Random": Holding(random.Random(0)),
    "a generator that is made on first use": Holding(None),
}


@pytest.mark.parametrize("version", [None, "1"])
@pytest.mark.parametrize("way", RANDOM)
def test_a_random_function_is_refused(way, version, cache_dir):
    cached = potluck.cache(RANDOM[way], version=version)
    for _ in range(2):
        with pytest.raises(ValueError, match="is random"):
            cached()
    assert entries(cache_dir) == []


def test_an_augmentation_that_is_switched_off_may_be_cached():
    class Flipped:
        chance = 0.0

        def __getitem__(self, index):
            return -index if random.random() < self.chance else index

    cached = potluck.cache(Flipped())
    cached.chance = 0.5
    with pytest.raises(ValueError, match="is random"):
        cached[1]
    cached.chance = 0.0
    assert (cached[1], cached[1], cached.stats().hits) == (1, 1, 1)


def test_a_miss_leaves_the_generators_as_a_hit_does():
    @potluck.cache(version="1")
    def noise(index):
        np.random.seed(index)
        return np.random.rand(3)

    def seeded_run():
        np.random.seed(5)
        return [(noise(index).tolist(), np.random.rand()) for index in range(3)]

    assert seeded_run() == seeded_run()
    assert noise.stats().hits == 3
