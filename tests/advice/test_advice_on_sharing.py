"""Jobs that share nothing are told what to change, and share once they have changed it."""

import itertools
import multiprocessing
import random
import socket
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from advice_tools import ANY, MANY_HITS, VOUCH, Buckets, Told, loader, sweep
from torch.utils import data

from forked import together
from potluck import cache
from samples import Samples, calls, one_pass

pytestmark = pytest.mark.lengthy

SUBSET = "split the whole dataset with torch's Subset"


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class OwnSubset(data.Subset):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Connected(Samples):
    def __init__(self):
        super().__init__()
        self.client = socket.socket()


class Counting(Samples):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return index


class Noisy(Samples):
    """Its noise cannot be seeded. Samples before `quiet` have none, which the trial read misses."""

    def __init__(self, quiet):
        super().__init__()
        self.quiet = quiet

    def __getitem__(self, index):
        return index, np.random.default_rng().random() * (index >= self.quiet)


class Fickle(Samples):
    def __init__(self, is_seeded):
        super().__init__()
        self.is_seeded = is_seeded

    def __getitem__(self, index):
        source = random if self.is_seeded else random.SystemRandom()
        return np.zeros(1, source.choice("bhilfd") if index else "b")


def padded(samples):
    longest = max(map(len, samples))
    return [sample + [0] * (longest - len(sample)) for sample in samples]


class Texts(Samples):
    def __getitem__(self, index):
        return [1] * (index + 1)


class PaddedTexts(Texts):
    def __getitems__(self, indices):
        return padded([self[index] for index in indices])


class Finite(data.IterableDataset):
    def __iter__(self):
        return iter(range(200))


class Endless(data.IterableDataset):
    def __iter__(self):
        return iter(random.random, None)


def fold(number):
    return [index for index in range(250) if index % 5 != number]


def split(number, **options):
    return loader(data.Subset(Samples(250), fold(number)), **options)


def weighted(weight=1, **options):
    return loader(sampler=data.WeightedRandomSampler([1, weight] * 100, 200), **options)


def generator(number):
    return torch.Generator().manual_seed(number)


# The advice, the jobs that are given it, and the jobs that have followed it.
CASES = {
    "a setting": (
        "dataset.width: 16 against 17. Make that the same in every job",
        lambda n: loader(Samples(width=16 + n)),
        lambda n: loader(Samples(width=16)),
    ),
    "two orders": (
        f'"any" against "fixed". If the order of the samples is free, {ANY}',
        lambda n: loader(generator=generator(0) if n else None),
        lambda n: loader(generator=generator(0) if n else None, order="any"),
    ),
    "two seeds": (
        f"within a window of each other. If the order of the samples is free, {ANY}",
        lambda n: loader(seed=n),
        lambda n: loader(order="any"),
    ),
    "a generator": (
        'with order="any" it would share',
        lambda n: loader(generator=generator(n)),
        lambda n: loader(generator=generator(n), order="any"),
    ),
    "buckets": (
        "give every job the same sampler and seed it alike",
        lambda n: loader(batch_sampler=Buckets(n)),
        lambda n: loader(batch_sampler=Buckets(0)),
    ),
    "buckets beside a shuffle": (
        '"fixed". If the order of the samples is free, use shuffle=True in place of the sampler',
        lambda n: loader(batch_sampler=Buckets(0)) if n else loader(),
        lambda n: loader(),
    ),
    "draws beside a shuffle": (
        f"Give every job that sampler, and {ANY}",
        lambda n: weighted(order="any") if n else loader(),
        lambda n: weighted(order="any"),
    ),
    "draws with other weights": (
        "Draws with replacement need equal datasets and weights. Make that the same",
        lambda n: weighted(1 + n, order="any"),
        lambda n: weighted(2, order="any"),
    ),
    "folds with a generator": (
        f"only if their order is free. If it is, {ANY}",
        lambda n: split(n, generator=generator(0)),
        lambda n: split(n, generator=generator(0), order="any"),
    ),
    "folds in sequence": (
        f"If it is, use shuffle=True and {ANY}",
        lambda n: split(n, shuffle=False),
        lambda n: split(n, shuffle=True, order="any"),
    ),
    "folds in a wrapper": (
        f"{SUBSET}(Rows(whole), indices)",
        lambda n: loader(Rows(data.Subset(Samples(250), fold(n)))),
        lambda n: loader(data.Subset(Rows(Samples(250)), fold(n))),
    ),
    "folds in a wrapper that is vouched for": (
        f"indices differs. Potluck cannot look through to that split, so {SUBSET}",
        lambda n: loader(Rows(data.Subset(Samples(250), fold(n))), fingerprint="v1"),
        lambda n: loader(data.Subset(Rows(Samples(250)), fold(n)), fingerprint="v1"),
    ),
    "folds in a subclass of Subset": (
        f"the whole dataset with a SubsetRandomSampler, and {ANY}",
        lambda n: loader(OwnSubset(Samples(250), fold(n))),
        lambda n: loader(Samples(250), sampler=data.SubsetRandomSampler(fold(n)), order="any"),
    ),
    "folds of a list": (
        f"If dataset.rows holds a fold or another part of the same data, {SUBSET}(Rows(whole)",
        lambda n: loader(Rows([f"{index}.jpg" for index in fold(n)])),
        lambda n: loader(data.Subset(Rows([f"{index}.jpg" for index in range(250)]), fold(n))),
    ),
    "folds of a tensor, with a generator": (
        f"{SUBSET}(TensorDataset(whole), indices), and {ANY}",
        lambda n: loader(data.TensorDataset(torch.arange(250)[fold(n)]), generator=generator(0)),
        lambda n: loader(
            data.Subset(data.TensorDataset(torch.arange(250)), fold(n)),
            generator=generator(0),
            order="any",
        ),
    ),
    "an opaque part": (
        VOUCH,
        lambda n: loader(Connected()),
        lambda n: loader(Connected(), fingerprint="v1"),
    ),
    "noise in the trial read": (
        f"with the same seed. If it is the same in every trainer, {VOUCH}",
        lambda n: loader(Noisy(quiet=0)),
        lambda n: loader(Noisy(quiet=0), fingerprint="v1"),
    ),
    "noise in the audit": (
        f"If only its value varies, and harmlessly, {VOUCH}",
        lambda n: loader(Noisy(quiet=1)),
        lambda n: loader(Noisy(quiet=1), fingerprint="v1"),
    ),
    "a type that varies, though vouched for": (
        "draw it from a generator that Potluck can seed",
        lambda n: loader(Fickle(is_seeded=False), collate_fn=list, fingerprint="v1"),
        lambda n: loader(Fickle(is_seeded=True), collate_fn=list, fingerprint="v1"),
    ),
    "a dataset that changes itself": (
        "With num_workers=1 it can share",
        lambda n: loader(Counting(), num_workers=0),
        lambda n: loader(Counting(), num_workers=1),
    ),
    "padding in the dataset": (
        "Move that step from __getitems__ to collate_fn",
        lambda n: loader(PaddedTexts(), collate_fn=list),
        lambda n: loader(Texts(), collate_fn=padded),
    ),
}
# What these jobs must not be told, since it would be refused or would change nothing.
USELESS = {
    "a setting": "Subset",
    "buckets": 'order="any"',
    "buckets beside a shuffle": 'order="any"',
    "folds in a wrapper that is vouched for": 'order="any"',
    "a type that varies, though vouched for": "vouch",
}


@pytest.mark.parametrize("case", CASES)
def test_jobs_share_once_they_follow_the_advice(case):
    advice, before, after = CASES[case]
    hits, told = sweep(before)
    assert hits < MANY_HITS and advice in told
    assert case not in USELESS or USELESS[case] not in told
    hits, told = sweep(after, passes=1)
    assert hits > MANY_HITS and "share='s'" not in told


@pytest.mark.slow
def test_folds_of_a_data_frame():
    import pandas as pd

    class Table(Rows):
        def __getitem__(self, index):
            return self.rows.iloc[index]["path"]

    frame = pd.DataFrame({"path": [f"{index}.jpg" for index in range(250)], "label": 0})
    for part in (lambda n: frame.iloc[fold(n)], lambda n: frame[n:].reset_index(drop=True)):
        hits, told = sweep(lambda n, part=part: loader(Table(part(n))))
        assert hits == 0 and "If dataset.rows holds a fold" in told
        assert f"{SUBSET}(Table(whole), indices)" in told
    assert sweep(lambda n: loader(data.Subset(Table(frame), fold(n))))[0] > MANY_HITS


class Scaled(Rows):
    def __init__(self, rows, scale):
        self.rows, self.scale = rows, scale

    def __getitem__(self, index):
        return self.rows[index] * self.scale


def test_jobs_that_must_differ_keep_the_work_before_that_in_the_cache(tmp_path):
    def decode(index):
        with open(tmp_path / "calls", "ab") as file:
            file.write(b".")
        return index

    class Lazy(Rows):
        def __getitem__(self, index):
            return self.rows(index)

        def __len__(self):
            return 400

    _, told = sweep(lambda n: loader(Scaled(Lazy(decode), n)))
    assert "keep the work before it with potluck.cache" in told and calls(tmp_path) >= 1600
    (tmp_path / "calls").unlink()
    sweep(lambda n: loader(Scaled(Lazy(cache(decode, version="1")), n)))
    assert calls(tmp_path) < 1200


def test_an_endless_stream_shares_whatever_the_seeds():
    def job(number, meet):
        with loader(Endless(), shuffle=False, order="latest") as endless:
            batches = iter(endless)
            next(batches), meet(), list(itertools.islice(batches, 50)), meet()
            return endless.stats().hits

    assert sum(together(job)) > MANY_HITS


def test_a_stream_that_ends_under_latest():
    with pytest.raises(ValueError, match="Leave order= out"):
        list(loader(Finite(), shuffle=False, order="latest"))
    with Told():
        assert torch.cat(list(loader(Finite(), shuffle=False))).tolist() == list(range(200))


def read_a_pass():
    with Told() as told, loader(num_workers=0) as made:
        one_pass(made)
    return made.stats().hits, told.text


def test_a_trial_in_a_pool():
    with loader() as neighbour:
        one_pass(neighbour)
        with multiprocessing.Pool(1) as pool:
            hits, told = pool.apply(read_a_pass)
        assert hits == 0 and "use a concurrent.futures.ProcessPoolExecutor" in told
        with ProcessPoolExecutor(1) as pool:
            assert pool.submit(read_a_pass).result()[0] > MANY_HITS
