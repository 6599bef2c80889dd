"""No change of code or settings leaves an old result in use, and no other change costs a hit."""

import argparse
import functools
import gc
import importlib
import multiprocessing
import os
import socket
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from cache_tools import FIRST_CHECKS, Ramps, entries, run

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
        return int([*ways, self.order[0], self.pixels[0, 0], self.method()][index % 100])

    def method(self):
        return 1


@pytest.fixture
def without_rechecks(monkeypatch):
    """They would hide a stale result."""
    monkeypatch.setattr("potluck._cache.job.is_checked", lambda number: False)


def test_a_setting_that_changes_between_two_calls_is_seen_at_once(monkeypatch, without_rechecks):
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
    for way, change in enumerate(changes):
        # No call is repeated, since that would take the fingerprint again.
        earlier, cached = potluck.cache(dataset), potluck.cache(dataset)
        assert [earlier[way], earlier[way + 100]] == [1, 1]
        assert (cached[way + 100], cached.stats().hits) == (1, 1)
        change()
        assert cached[way] == 2, way


class Scaled:
    def __init__(self):
        self.scale = 1

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.scale


class Doubled(Scaled):
    def __getitem__(self, index):
        return 2 * self.scale


@pytest.mark.parametrize(("name", "new"), [("__class__", Doubled), ("__dict__", {"scale": 2})])
def test_a_new_class_or_namespace_is_seen_at_once(name, new, without_rechecks):
    dataset = Scaled()
    cached = potluck.cache(dataset)
    assert [potluck.cache(dataset)[1], cached[0]] == [1, 1]
    setattr(dataset, name, new)
    assert cached[1] == 2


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
        assert output.splitlines() == [f"{strength} {hits}"] * 4 and "Warning" not in warnings
        assert warnings.count("only under other settings") == 4 * (strength == 2)


def test_a_lazily_imported_setting_may_change_later(tmp_path, monkeypatch, without_rechecks):
    (tmp_path / "late_settings.py").write_text("STRENGTH = 1")
    monkeypatch.syspath_prepend(tmp_path)

    @potluck.cache
    def strength():
        import late_settings

        return late_settings.STRENGTH

    assert strength() == strength() == 1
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


def test_a_change_deep_in_a_large_array_shows_in_the_next_epoch_and_leaves_no_wrong_entry():
    labels = np.zeros(10**6)

    def label(index):
        return labels[-1 - index]

    cached = potluck.cache(label, version="1")
    assert sum(map(cached, range(100))) == 0
    labels[-200:] = 1
    assert sum(map(cached, range(100, 200))) == 100
    assert sum(map(cached, range(200))) == 200
    labels[:] = 0
    assert sum(map(potluck.cache(label, version="1"), range(200))) == 0


@pytest.mark.parametrize("make_loader", [torch.utils.data.DataLoader, potluck.DataLoader])
def test_a_deep_change_shows_in_a_pass_that_repeats_no_call(make_loader):
    labels = np.zeros(10**6)

    class Labels:
        def __getitem__(self, index):
            return labels[-1 - index]

    assert sum(map(potluck.cache(Labels(), version="1").__getitem__, range(20))) == 0
    cached = potluck.cache(Labels(), version="1")
    assert sum(make_loader(cached, sampler=range(10))) == 0 and cached.stats().hits == 10
    labels[-20:] = 1
    assert sum(make_loader(cached, sampler=range(10, 20))) == 10


def test_weights_that_are_swapped_in_and_out_leave_no_wrong_entry():
    weights = torch.nn.Parameter(torch.zeros(10**6))
    cached = potluck.cache(lambda index: weights[-1 - index].item(), version="1")
    assert cached(0) == 0
    weights.data.fill_(1)
    assert cached(1) == 1
    weights.data.fill_(0)
    assert cached(1) == 0


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor], ids=["list", "array", "tensor"])
def test_an_edit_to_the_row_of_an_index_shows_at_once(kind):
    labels = kind([0] * 10**5)
    first, second = (potluck.cache(lambda index: int(labels[index]), version="1") for _ in "12")
    assert [first(7), first(8), second(7), second.stats().hits] == [0, 0, 0, 1]
    (labels.numpy() if torch.is_tensor(labels) else labels)[8] = 1
    assert second(8) == 1


class Vocabulary:
    def __init__(self):
        self.ids = {}

    def __call__(self, word):
        return self.ids.setdefault(word, len(self.ids))


@pytest.mark.parametrize("version", [None, "1"])
def test_a_function_that_learns_as_it_goes_gives_what_it_would_without_the_cache(version):
    for words in ("abcab", "cbaac", "abcab"):
        cached, plain = potluck.cache(Vocabulary(), version=version), Vocabulary()
        assert list(map(cached, words)) == list(map(plain, words))
        assert cached.__wrapped__.ids == plain.ids


class Lazy:
    calls, table = 0, None

    def __getitem__(self, index):
        self.table = self.table or list(range(10))
        return self.table[index]


def test_a_function_that_sets_itself_up_misses_only_its_first_call():
    for misses in (11, 1):
        cached = potluck.cache(Lazy())
        assert [cached[index % 10] for index in range(100)] == [*range(10)] * 10
        assert cached.stats().misses == misses


def test_a_function_that_counts_its_calls_is_told_how_to_be_cached():
    class Counts(Lazy):
        def __getitem__(self, index):
            self.calls += 1
            return index

    class Mended(Counts):
        def __potluck_fingerprint__(self):
            return "Counts"

    counts, mended = potluck.cache(Counts(), version="1"), potluck.cache(Mended(), version="1")
    with pytest.warns(UserWarning, match="calls: 31 against 32.*__potluck_fingerprint__") as caught:
        for cached in (counts, mended):
            assert [cached[index % 10] for index in range(100)] == [*range(10)] * 10
    assert (len(caught), counts.calls, mended.calls) == (1, 100, 10)


def test_a_change_that_only_the_fingerprint_sees_is_reported_too(cache_dir):
    visits = np.zeros(10**5, int)

    def visit(index):
        visits[1] += 1
        return visits[1]

    cached = potluck.cache(visit, version="1")
    with pytest.warns(UserWarning, match="changes all the time .*visits") as caught:
        assert [cached(0) for _ in range(40)] == list(range(1, 41))
    assert (len(caught), entries(cache_dir)) == (1, 0)


@pytest.fixture
def augments():
    """The class is made for each test, so that its methods use that test's directory."""

    class Augments:
        def __init__(self, crop=1, scale=1, offset=0, rate=0.1):
            self.crop, self.scale = crop, scale
            self.args = argparse.Namespace(offset=offset, rate=rate)

        @property
        def offset(self):
            args = self.args
            return args.offset

        def scaled(self, index):
            return sum(self.scale for _ in range(index))

        @potluck.cache
        def load(self, index):
            return self.scaled(index) + self.offset

        @potluck.cache
        def hands_itself_on(self, index):
            return crop_of(self)

        @potluck.cache
        def reads_by_name(self, index):
            return getattr(self, "cr" + "op" * index)

        @potluck.cache
        def calls_back(self, index):
            return self.callback()

        @potluck.cache
        def asks_its_class(self, index):
            return self.default_crop()

        @classmethod
        def default_crop(cls):
            return cls.crop

        def cropped(self):
            return self.crop

    return Augments


def crop_of(dataset):
    return dataset.crop


def test_a_method_hits_across_the_settings_that_it_never_reads(augments):
    trials = [{}, {"crop": 2}, {"rate": 0.2}, {"scale": 2}, {"offset": 1}]
    assert [augments(**trial).load(3) for trial in trials] == [3, 3, 3, 6, 4]
    assert augments.load.stats().hits == 2
    bound = [potluck.cache(augments(crop).scaled) for crop in (1, 2)]
    assert [(method(3), method.stats().hits) for method in bound] == [(3, 0), (3, 1)]


@pytest.mark.parametrize(
    "method", ["hands_itself_on", "reads_by_name", "calls_back", "asks_its_class"]
)
def test_a_method_whose_reads_cannot_be_followed_counts_the_whole_instance(augments, method):
    for crop in (1, 2):
        dataset = augments(crop)
        dataset.callback, augments.crop = dataset.cropped, crop
        assert getattr(dataset, method)(1) == crop


def test_a_method_does_not_keep_its_instance_alive(augments):
    dataset = augments()
    dataset.load(1)
    reference = weakref.ref(dataset)
    del dataset
    gc.collect()
    assert reference() is None


def test_a_method_on_very_many_instances_takes_few_files(augments, cache_dir):
    for _ in range(2):
        assert [augments(scale=scale).load(1) for scale in range(100)] == list(range(100))
    assert entries(cache_dir) == 100 and len(list(cache_dir.rglob("*"))) < 80


def test_one_line_names_the_setting_that_all_entries_miss_by(tally, caplog):
    for width in (3, 3, 4):
        list(map(potluck.cache(Ramps(tally, width=width)).__getitem__, range(5)))
    assert caplog.messages == [
        "Ramps has cached results only under other settings (Ramps.width: 4 against 3)"
    ]


def test_rechecks_are_the_first_64_hits_and_then_under_one_in_a_hundred(tally):
    cached = potluck.cache(Ramps(tally, width=1))
    for _ in range(1 + FIRST_CHECKS):
        cached[0]
    assert tally.take() == 1 + FIRST_CHECKS
    for _ in range(3000):
        cached[0]
    assert 1 <= tally.take() <= 30


def test_a_change_that_nothing_tracks_is_caught_by_a_recheck(cache_dir):
    def load(index):
        return index, sys.getrecursionlimit()

    limit = sys.getrecursionlimit()
    assert len(list(map(potluck.cache(load), range(100)))) == entries(cache_dir)
    sys.setrecursionlimit(limit + 1)
    try:
        with pytest.warns(UserWarning, match=r"load no longer gives .*result\[1\]") as caught:
            assert {found for _, found in map(potluck.cache(load), range(100))} == {limit + 1}
    finally:
        sys.setrecursionlimit(limit)
    assert len(caught) == 1 and entries(cache_dir) == 0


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


def model_of(seed, activation=torch.nn.ReLU):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), activation()).requires_grad_(False)


def test_with_a_version_all_that_is_not_code_still_counts(monkeypatch):
    def from_global(number):
        return STRENGTH * number

    def closure_over(value):
        return lambda number: value(number)

    makers = [
        *(functools.partial(model_of, *given) for given in [(0,), (1,), (1, torch.nn.Tanh)]),
        *(functools.partial(closure_over, it) for it in (torch.sin, torch.cos, model_of(2))),
        *(lambda it=it: functools.partial(torch.mul, torch.full([4], it)) for it in (2, 3)),
        lambda: from_global,
        lambda: monkeypatch.setitem(globals(), "STRENGTH", 5) or from_global,
    ]
    for make in makers:
        first, second = (potluck.cache(make(), version="1") for _ in range(2))
        expected = first.__wrapped__(torch.ones(4))
        assert first(torch.ones(4)).equal(expected) and second(torch.ones(4)).equal(expected)
        assert (first.stats().hits, second.stats().hits) == (0, 1)


def test_a_version_does_not_vouch_for_what_another_process_can_change():
    epoch = multiprocessing.Value("i", 0)
    cached = potluck.cache(lambda: epoch.value, version="1")
    with pytest.warns(UserWarning, match="other processes can change"):
        assert [cached() for epoch.value in range(3)] == [0, 1, 2]


def test_an_opaque_function_is_cached_only_with_a_version():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        cached = potluck.cache(lambda: ours.family)
        with pytest.warns(UserWarning, match="is not cached: .*ours is a socket.*version="):
            assert cached() == cached()
        vouched = potluck.cache(cached.__wrapped__, version="1")
        assert vouched() == vouched()
    assert (cached.stats().hits, vouched.stats().hits) == (0, 1)
