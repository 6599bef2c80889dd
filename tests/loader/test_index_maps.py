"""Folds, splits and samplers share the samples that they have in common, and no others."""

import collections
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from forked import in_step, noted, together
from potluck import DataLoader
from samples import Samples, calls, indices_of, one_pass, rows_of

LENGTH = 1500


def fold(number):
    return [index for index in range(LENGTH) if index % 5 != number]


def nested(base, number):
    outer = data.Subset(base, np.arange(LENGTH)[::-1])
    return data.Subset(outer, torch.tensor([LENGTH - 1 - index for index in fold(number)]))


def split(base, number):
    return data.random_split(base, [0.8, 0.2], torch.Generator().manual_seed(number))[0]


KINDS = {
    "subsets": lambda base, n: ({"dataset": data.Subset(base, fold(n))}, fold(n)),
    "nested": lambda base, n: ({"dataset": nested(base, n)}, fold(n)),
    "random splits": lambda base, n: ({"dataset": split(base, n)}, split(base, n).indices),
    "repeats": lambda base, n: (
        {"dataset": data.Subset(base, fold(n) + fold(n)[:99] * 2)},
        fold(n) + fold(n)[:99] * 2,
    ),
    "samplers": lambda base, n: (
        {"dataset": base, "sampler": data.SubsetRandomSampler(fold(n) + [7] * n), "shuffle": None},
        fold(n) + [7] * n,
    ),
    "a fold and the whole": lambda base, n: (
        ({"dataset": data.Subset(base, fold(n))}, fold(n))
        if n
        else ({"dataset": base}, range(LENGTH))
    ),
}


def shared(**options):
    defaults = {"batch_size": 16, "shuffle": True, "num_workers": 1, "order": "any"}
    return DataLoader(share="s", **defaults | options)


def rows_in_step(loader, meet):
    return [row for batch in in_step(loader, meet) for row in rows_of(batch)]


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", KINDS)
def test_jobs_share_what_they_have_in_common(tmp_path, kind):
    def job(number, meet):
        options, own = KINDS[kind](Samples(LENGTH, folder=tmp_path), number)
        with noted() as warnings:
            loader = shared(**options)
            passes = [rows_in_step(loader, meet) for _ in range(2)]
        assert [sorted(indices_of(rows)) for rows in passes] == [sorted(own)] * 2
        assert len({copy for rows in passes for _, copy in rows}) == 2 * len(own)
        assert warnings == []
        return 2 * len(own)

    assert sum(together(job, 3)) / calls(tmp_path) > 1.7


def test_hugging_face_selections_share():
    import datasets

    whole = datasets.Dataset.from_dict({"index": range(LENGTH)})

    def job(number, meet):
        own = whole.train_test_split(0.2, seed=1)["train"] if number else whole.select(fold(0))
        loader = shared(dataset=own)
        seen = torch.cat([batch["index"] for batch in in_step(loader, meet)])
        assert sorted(seen.tolist()) == sorted(own["index"])
        return loader.stats().hits

    assert sum(together(job)) > LENGTH / 3


def negate_columns(columns):
    return {"index": [-index for index in columns["index"]]}


def negate_in_worker(worker_id):
    data.get_worker_info().dataset.set_transform(negate_columns)


def test_worker_init_fn_may_change_a_hugging_face_selection():
    import datasets

    own = datasets.Dataset.from_dict({"index": range(LENGTH)}).select([5, 3, 8, 1])
    with shared(dataset=own, worker_init_fn=negate_in_worker) as loader:
        assert sorted(torch.cat([batch["index"] for batch in loader]).tolist()) == [-8, -5, -3, -1]


class Negated(data.Subset):
    def __getitem__(self, index):
        return -super().__getitem__(index)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_a_subset_that_fetches_in_its_own_way_is_not_looked_through():
    with shared(dataset=Negated(range(100), range(50, 60))) as loader:
        assert sorted(torch.cat(list(loader)).tolist()) == [*range(-59, -49)]


def test_a_small_subset_does_not_pay_for_its_base(tmp_path):
    def job(number, meet):
        own = range(number * 100, 10**9, 5 * 10**6)
        loader = shared(dataset=data.Subset(Samples(10**9, folder=tmp_path), own))
        return sorted(indices_of(rows_in_step(loader, meet))) == list(own)

    assert together(job) == [True, True]
    assert calls(tmp_path) < 2 * 200 + 200


def test_a_subset_that_changes_between_passes():
    subset = data.Subset(Samples(), [*range(50)])
    with shared(dataset=subset) as loader:
        one_pass(loader)
        subset.indices[:] = range(100, 150)
        assert sorted(indices_of(one_pass(loader))) == subset.indices


def note_the_length(_):
    info = data.get_worker_info()
    info.dataset.dataset.width = len(info.dataset)


def test_worker_info_has_the_users_dataset():
    with shared(dataset=data.Subset(Samples(), range(5)), worker_init_fn=note_the_length) as loader:
        assert next(iter(loader))[2].shape == (5, 5)


@pytest.mark.parametrize("kind", ["random splits", "samplers"])
def test_alone_a_job_gets_the_indices_of_torchs_loader(kind):
    options = {"batch_size": 16, "shuffle": True, **KINDS[kind](Samples(LENGTH), 1)[0]}
    orders = []
    for make in (data.DataLoader, shared):
        torch.manual_seed(0)
        orders.append(indices_of(one_pass(make(**options))))
    assert orders[0] == orders[1]


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", ["repeats", "samplers"])
def test_a_fold_in_company_resumes_and_replays(tmp_path, kind):
    def job(number, meet):
        options, own = KINDS[kind](Samples(LENGTH), number)
        loader = shared(record=tmp_path / str(number), **options)
        recorded = rows_in_step(loader, meet)
        batches = iter(loader)
        seen = [row for _ in range(20) for row in rows_of(next(batches))]
        resumed = shared(**options)
        resumed.load_state_dict(loader.state_dict())
        assert sorted(indices_of(seen + rows_in_step(resumed, meet))) == sorted(own)
        assert one_pass(shared(replay=tmp_path / str(number), **options)) == recorded

    together(job)


def test_substitutes_come_from_the_fold():
    subset = data.Subset(Samples(traps=dict.fromkeys(range(100, 110), "raise")), range(100, 200))
    with shared(dataset=subset, on_error="skip") as loader:
        assert set(indices_of(one_pass(loader))) == set(range(110, 200))
        assert loader.stats().skipped == 10


def deviation(counts, expected):
    """How many standard deviations the chi-square of some counts lies above its mean."""
    freedom = len(counts) - 1
    return (((counts - expected) ** 2 / expected).sum() - freedom) / (2 * freedom) ** 0.5


@pytest.mark.lengthy
def test_what_folds_have_in_common_comes_neither_early_nor_late():
    def job(number, meet):
        loader = shared(dataset=data.Subset(range(900), range(300 * number, 600 + 300 * number)))
        passes = [torch.cat(in_step(loader, meet)).numpy() for _ in range(10)]
        is_common = np.array([(order >= 300) & (order < 600) for order in passes])
        return is_common.reshape(10, 6, 100).sum(axis=(0, 2)), loader.stats().hits

    results = together(job)
    assert sum(hits for _, hits in results) > 1000
    # Half of all places count, so the variance of a count is half its mean.
    assert all(abs(counts - 500).max() < 5 * 250**0.5 for counts, _ in results)


@pytest.mark.lengthy
@pytest.mark.parametrize("weights", [None, np.arange(50) % 5])
def test_draws_with_replacement_keep_their_distribution(tmp_path, weights):
    def job(number, meet):
        dataset, draws = Samples(50, folder=tmp_path), 3000 + number
        if weights is None:
            sampler = data.RandomSampler(dataset, True, draws)
        else:
            sampler = data.WeightedRandomSampler(weights, draws)
        rows = rows_in_step(shared(dataset=dataset, sampler=sampler, shuffle=None), meet)
        assert len({copy for _, copy in rows}) == len(rows) == draws
        return np.bincount(indices_of(rows), minlength=50)

    shares = np.ones(50) if weights is None else weights
    for counts in together(job, 3):
        assert not counts[shares == 0].any()
        expected = counts.sum() * shares / shares.sum()
        assert deviation(counts[shares > 0], expected[shares > 0]) < 6
    assert calls(tmp_path) < 1.3 * 3000


def test_other_weights_do_not_share():
    def job(number, meet):
        sampler = data.WeightedRandomSampler([number, 1 - number], 200)
        with noted() as warnings:
            batches = in_step(shared(dataset=range(2), sampler=sampler, shuffle=None), meet)
        return set(torch.cat(batches).tolist()), len(warnings), "sampler.weights" in warnings[0]

    assert together(job) == [({1}, 1, True), ({0}, 1, True)]


class EndlessBatches(data.BatchSampler):
    def __iter__(self):
        while True:
            yield from super().__iter__()


class EndlessKeys:
    def __iter__(self):
        return (random.randrange(8) for _ in itertools.count())


@pytest.mark.lengthy
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_sampler": EndlessBatches(range(8), 4, False)},
        {"sampler": EndlessKeys(), "batch_size": 4},
        {"sampler": EndlessKeys(), "batch_size": None},
    ],
)
def test_an_endless_sampler_takes_bounded_memory(options, on_error):
    with DataLoader(range(8), num_workers=1, share="s", on_error=on_error, **options) as loader:
        collections.deque(itertools.islice(loader, 1500), maxlen=0)
        assert len(loader._engine.epochs.current.log) <= 8


def test_a_subclass_that_makes_its_own_iterator_reads_through_potluck():
    class Eager(DataLoader):
        def __iter__(self):
            return self._get_iterator()

    with Eager(range(8), 4, num_workers=1) as loader:
        assert len(list(loader)) == 2 and loader.stats().delivered == 8
