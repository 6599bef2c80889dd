"""Jobs whose finite streams would be the same share them, and each gets torch's batches."""

import argparse
import itertools
import random

import numpy as np
import pytest
import torch
from stream_tools import START, WORKERS, Stateful, Stream, listed, new_calls, read, shared, torchs
from torch.utils import data

from forked import together
from harness import feeds
from potluck import DataLoader

pytestmark = [
    pytest.mark.lengthy,
    pytest.mark.filterwarnings("error::potluck.errors.NotSharingWarning"),
]


def assert_follows(dataset, first, second, passes=1, most_calls=None):
    """The second loader reads after the first, and makes little more than each lane's start."""
    with shared(dataset, **first) as leader, shared(dataset, **second) as follower:
        oracles = torchs(dataset, **first), torchs(dataset, **second)
        for _ in range(passes):
            expected = list(map(read, oracles))
            assert read(leader) == expected[0]
            new_calls(dataset.folder)
            assert read(follower) == expected[1]
            start = START + (second.get("batch_size") or 16)
            assert new_calls(dataset.folder) <= (most_calls or WORKERS * start)


SETTINGS = {
    "default": {},
    "another size": {"batch_size": 50},
    "no batches": {"batch_size": None},
    "collate_fn": {"batch_size": 7, "collate_fn": listed},
    "drop_last": {"batch_size": 35, "drop_last": True},
    "whole batches": {"batch_size": 20, "drop_last": True, "prefetch_factor": 1},
}


@pytest.mark.parametrize("kind", [Stream, Stateful])
def test_batch_size_and_collation_may_differ(tmp_path, kind):
    dataset, names = kind(tmp_path, 400), list(SETTINGS)
    expected = {name: read(torchs(dataset, **options)) for name, options in SETTINGS.items()}
    # Each kind of loader supplies once, and each time the next three follow it.
    for turn, first in enumerate(names):
        with shared(dataset, share=first, **SETTINGS[first]) as leader:
            assert read(leader) == expected[first]
            for name in (names * 2)[turn + 1 : turn + 4]:
                new_calls(tmp_path)
                with shared(dataset, share=first, **SETTINGS[name]) as follower:
                    assert read(follower) == expected[name]
                    assert new_calls(tmp_path) <= WORKERS * 100
                    assert follower.stats().hits >= 200


def test_jobs_side_by_side_make_each_sample_about_once(tmp_path):
    dataset = Stream(tmp_path, 3000)
    options = [{"batch_size": 32}, SETTINGS["another size"], SETTINGS["drop_last"]]
    options.append({"batch_size": 21, "collate_fn": listed})

    def job(number, meet):
        with shared(dataset, **options[number]) as loader:
            meet()
            batches = read(loader)
            meet()
        return batches

    results = together(job, 4)
    assert new_calls(tmp_path) < 3000 * 1.5
    assert results == [read(torchs(dataset, **given)) for given in options]


@pytest.mark.parametrize("length", [0, 1, 2 * START, 2 * START + 33])
def test_streams_that_end_at_or_within_the_start(tmp_path, length):
    assert_follows(Stream(tmp_path, length), {}, {"batch_size": 10})


class Permuted(Stream):
    """Its images have their channels last in memory. With `is_mixed`, only every fifth has."""

    def __init__(self, folder, is_mixed):
        super().__init__(folder, 200)
        self.is_mixed = is_mixed

    def sample(self, index):
        super().sample(index)
        image = torch.rand(4, 5, 3).permute(2, 0, 1)
        return image.contiguous() if self.is_mixed and index % 5 else image


def strides(samples):
    return [sample.stride() for sample in samples], sum(samples[1:], samples[0] + 0)


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("second", [{}, {"collate_fn": strides}, {"batch_size": None}])
def test_samples_keep_their_layout(tmp_path, is_mixed, second):
    assert_follows(Permuted(tmp_path, is_mixed), {"batch_size": 12}, second)


class Records(Stream):
    def sample(self, index):
        super().sample(index)
        tokens = [random.randrange(100) for _ in range(random.randrange(1, 40))]
        return {"tokens": tokens, "text": f"row {index}", "tags": {index % 3}, "none": None}


def take_apart(samples):
    return [(sample.pop("tokens"), sample.pop("tags"), sample) for sample in samples]


def test_a_collate_fn_may_ruin_its_samples(tmp_path):
    assert_follows(Records(tmp_path, 400), {"collate_fn": take_apart}, {"collate_fn": list})


class Shuffled(Stream):
    """It has a generator of its own, and counts its epochs as it begins one or as it ends one."""

    def __init__(self, folder, counts_at_end=False):
        super().__init__(folder, 400)
        self.generator, self.epoch, self.counts_at_end = np.random.default_rng(3), 0, counts_at_end

    def __iter__(self):
        self.epoch += not self.counts_at_end
        for index in self.generator.permutation(self.indices()).tolist():
            yield *self.sample(index), self.generator.random(), self.epoch
        self.epoch += self.counts_at_end


class Reseeded(Stream):
    generator = random.Random(1)

    def __iter__(self):
        self.generator = random.Random(self.generator.random())
        return ((*sample, self.generator.random()) for sample in super().__iter__())


@pytest.mark.parametrize("kind", [Shuffled, Reseeded])
def test_persistent_workers_share_every_pass(tmp_path, kind):
    kept = {"persistent_workers": True}
    second = kept | {"batch_size": 25, "collate_fn": read}
    assert_follows(kind(tmp_path), kept, second, passes=3)


class Lines(Stream):
    """Each pass goes on in a file where the last has stopped."""

    file = None

    def __iter__(self):
        self.file = self.file or open(f"{self.folder}/lines")  # noqa: SIM115
        return (int(self.file.readline()) for _ in range(200))


class Endless(Stream):
    rest = None

    def __iter__(self):
        self.rest = self.rest or (number for number in range(10**9))
        return (next(self.rest) for _ in range(200))


@pytest.mark.parametrize("make", [lambda folder: Shuffled(folder, True), Lines, Endless])
def test_persistent_workers_whose_dataset_remembers_a_pass(tmp_path, make):
    (tmp_path / "lines").write_text("".join(f"{number}\n" for number in range(1000)))
    kept = {"persistent_workers": True}
    assert_follows(make(tmp_path), kept, kept | {"batch_size": 10}, passes=3, most_calls=10**6)


@pytest.mark.parametrize("kind", [Shuffled, Stateful])
def test_persistent_workers_after_an_abandoned_pass(tmp_path, kind):
    dataset, kept = kind(tmp_path), {"persistent_workers": True}
    with shared(dataset, **kept) as leader, shared(dataset, 10, **kept) as follower:
        read(leader)
        oracle = torchs(dataset, 10, **kept)
        for count in (31, None, 3, 0, 20):
            assert read(follower, count) == read(oracle, count)
        assert follower.stats().hits > 150


def test_with_a_seed_jobs_get_what_they_get_alone(tmp_path):
    dataset = Stream(tmp_path)
    alone = DataLoader(dataset, 10, num_workers=2, seed=3)
    with shared(dataset, seed=3) as leader, shared(dataset, 10, seed=3, generator=None) as follower:
        for _ in range(2):
            read(leader)
            assert read(follower) == read(alone)
        assert follower.stats().hits > 2000


def test_spawned_workers(tmp_path):
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    dataset = Stream(tmp_path, 300)
    with shared(dataset, num_workers=1) as leader, shared(dataset, **options) as follower:
        assert read(leader) == read(follower)
        assert follower.stats().hits == 300 - START


class Configured(Stream):
    def __init__(self, folder, args):
        super().__init__(folder)
        self.args = args

    def sample(self, index):
        return super().sample(index * self.args.scale)


def test_settings_that_the_stream_does_not_read_may_differ(tmp_path):
    datasets = [Configured(tmp_path, argparse.Namespace(scale=2, lr=lr)) for lr in (0.1, 0.2)]
    with shared(datasets[0]) as leader, shared(datasets[1]) as follower:
        assert read(leader) == read(follower) == read(torchs(datasets[1]))
        assert follower.stats().hits > 1000


def test_ranks_share_with_their_like(tmp_path, monkeypatch):
    class Split(data.IterableDataset):
        def __iter__(self):
            # The ranks differ only after the start that is compared.
            rank = torch.distributed.get_rank()
            return (index * (rank if index > 2 * START else 1) for index in range(600))

    def job(number, meet):
        store = f"file://{tmp_path}/{number // 2}"
        torch.distributed.init_process_group("gloo", store, world_size=2, rank=number % 2)
        with shared(Split()) as loader:
            meet()
            is_torchs = read(loader) == read(torchs(Split()))
            meet()
            return is_torchs, loader.stats().hits

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    are_torchs, hits = zip(*together(job, 4), strict=True)
    assert all(are_torchs) and hits[0] + hits[2] > 800 and hits[1] + hits[3] > 800


def test_memory_stays_within_the_window(tmp_path):
    """The stream is 20 times the window, and the loaders take turns at being far ahead."""
    dataset, window = Stream(tmp_path, 2500, width=4096), 4 << 20
    loaders = [shared(dataset, 8, window=window) for _ in range(2)]
    iterators, counts, peak = list(map(iter, loaders)), [0, 0], 0
    for turn, count in enumerate([20, 40, 100, 200, 10**6, 10**6]):
        counts[turn % 2] += sum(len(it[0]) for it in itertools.islice(iterators[turn % 2], count))
        peak = max(peak, feeds()[0]["shared_bytes"])
    # Each loader may have four batches under way, and each worker may be writing one.
    assert counts == [2500] * 2 and peak <= window + 12 * 8 * 33_000
