"""What the jobs of a sweep cost together, counted by the dataset's calls."""

import argparse
import random

import numpy as np
import pytest
import torch

from forked import in_step, noted, one_after_another, together
from harness import feeds
from potluck import DataLoader
from samples import Samples, assert_exact, calls, indices_of, one_pass, rows_of

PROBE = 22
"""The most samples that the probe reads of a dataset with `__getitems__`."""


class Batched(Samples):
    """It fetches batches, as a Hugging Face dataset does."""

    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Padded(Samples):
    """Its samples are as long as the longest of their batch."""

    def __getitems__(self, indices):
        longest = max(index % 7 for index in indices) + 1
        return [(index, np.ones(longest), self.noise()) for index in indices]

    def noise(self):
        return 0


class PaddedAndAugmented(Padded):
    def noise(self):
        return random.random()


class OneSizePerBatch(Samples):
    def __getitems__(self, indices):
        size = random.randrange(1, 1000)
        return [(index, np.ones(size), 0) for index in indices]


def flat(batches):
    return [row for batch in batches for row in rows_of(batch)]


@pytest.mark.parametrize("kind", [Samples, Batched])
def test_one_order_is_shared_at_any_batch_size_and_number_of_workers(tmp_path, kind):
    order = torch.randperm(600).tolist()

    def job(number, meet):
        dataset, size = kind(600, folder=tmp_path), [16, 50][number]
        loader = DataLoader(dataset, size, sampler=order, num_workers=1 + number, share="s")
        return [flat(in_step(loader, meet)) for _ in range(4)]

    for passes in together(job):
        assert_exact(passes, 600)
        assert all(indices_of(rows) == order for rows in passes)
    # On a slow machine, one job may read its first pass alone while it waits for its admission.
    assert 2 * 4 * 600 / calls(tmp_path) > 1.45


def test_a_job_that_starts_epochs_later_takes_the_rows_of_those_epochs(tmp_path):
    def job(number, meet):
        for _ in one_after_another(number, meet):
            torch.manual_seed(0)
            dataset, size = Batched(200, folder=tmp_path), 8 << number
            loader = DataLoader(dataset, size, True, num_workers=1, share="s", order="fixed")
            passes = [one_pass(loader) for _ in range(3)]
        return passes

    first, second = together(job)
    assert_exact(second, 200)
    assert first[1:] == second[1:]


@pytest.mark.parametrize("kind", [Padded, PaddedAndAugmented, OneSizePerBatch])
def test_a_sample_that_depends_on_its_batch_is_made_in_that_batch(kind):
    def job(number, meet):
        loader = DataLoader(kind(120), 2 + 3 * number, num_workers=1, share="s")
        batches = [batch for _ in range(2) for batch in in_step(loader, meet)]
        return [(indices.tolist(), padded.shape[1]) for indices, padded, _ in batches]

    # Samples of two batches would differ in length, and could not even be stacked.
    for batches in together(job):
        assert [index for indices, _ in batches for index in indices] == [*range(120)] * 2
        if kind is not OneSizePerBatch:
            assert all(width == max(it % 7 for it in indices) + 1 for indices, width in batches)


@pytest.mark.parametrize("kind", [Padded, PaddedAndAugmented])
def test_padded_samples_are_not_mixed_under_any_and_share_once_collate_fn_pads(kind):
    with noted() as warnings:
        for indices, padded, _ in DataLoader(kind(120), 3, True, num_workers=1, share="s"):
            assert padded.shape[1] == max(indices % 7) + 1
    assert len(warnings) == 1 and "from __getitems__ to collate_fn" in warnings[0]

    class Unpadded(Samples):
        def __getitems__(self, indices):
            return [torch.ones(index % 7 + 1) for index in indices]

    def job(_, meet):
        pad = torch.nn.utils.rnn.pad_sequence
        loader = DataLoader(Unpadded(600), 3, True, num_workers=1, collate_fn=pad, share="s")
        for _ in range(2):
            in_step(loader, meet)
        return loader.stats().hits

    assert sum(together(job)) > 300


def test_seeded_batches_do_not_depend_on_the_batch_sizes_of_other_jobs():
    def read(size, meet=lambda: None):
        with DataLoader(Batched(100), size, num_workers=1, share="s", seed=3) as loader:
            return [flat(in_step(loader, meet)) for _ in range(2)]

    assert together(lambda number, meet: read(4 << number, meet)) == [read(4), read(8)]


@pytest.mark.parametrize("keeps_loaders", [False, True])
def test_a_loader_that_is_rebuilt_for_each_evaluation_is_admitted_once(tmp_path, keeps_loaders):
    def job(_, meet):
        kept, counts = [], []
        for _ in range(6):
            loader = DataLoader(Batched(40, folder=tmp_path), 8, num_workers=1, share="s")
            assert_exact([flat(in_step(loader, meet))], 40)
            kept.append(loader) if keeps_loaders else loader.close()
            counts.append(calls(tmp_path))
            meet()
        return counts

    counts = together(job)[0]
    # An admission makes each sample in one job's worker, and again in the other's.
    assert counts[0] <= 2 * PROBE + 2 * 40 + 2 * 40
    # The last three evaluations are shared in full. A later check makes one batch again.
    assert counts[5] - counts[2] <= 3 * 40 + 8


def test_a_rebuilt_loader_that_is_alone_makes_the_calls_that_torch_would(tmp_path):
    def evaluate():
        one_pass(DataLoader(Batched(40, folder=tmp_path), 8, num_workers=1, share="s"))
        return calls(tmp_path)

    assert evaluate() <= 40 + PROBE
    assert -evaluate() + evaluate() == 40


def test_the_window_grows_only_in_fixed_order_and_if_no_size_was_chosen(monkeypatch):
    monkeypatch.setattr("potluck._native.memory_bytes", lambda: 80 << 30)
    for options, limit in [({}, 10 << 30), ({"shuffle": True}, 1 << 30), ({"window": 999}, 999)]:
        with DataLoader(Samples(), 8, num_workers=1, share=str(limit), **options) as loader:
            one_pass(loader)
            (feed,) = (feed for feed in feeds() if feed["name"] == str(limit))
            assert feed["window_limit"] == limit


def test_a_rebuilt_loader_is_probed_again_if_its_worker_init_fn_reads_an_uncounted_setting():
    class Shifted(Samples):
        shift = 0

        def __getitem__(self, index):
            return index + self.shift

    def shift(_):
        dataset = torch.utils.data.get_worker_info().dataset
        if dataset.args.is_shifted:
            dataset.shift = 1000

    loaders = []
    for is_shifted in (False, True):
        dataset = Shifted()
        dataset.args = argparse.Namespace(is_shifted=is_shifted)
        loaders.append(DataLoader(dataset, 8, True, num_workers=1, worker_init_fn=shift, share="s"))
        with noted() as warnings:
            assert (next(iter(loaders[-1])) >= 1000).tolist() == [is_shifted] * 8
        # The audit would warn, so it is the fingerprint that has kept the two apart.
        assert not warnings
    assert len(feeds()) == 2


def test_jobs_with_different_orders_pay_for_nothing_but_their_admission():
    def job(number, meet):
        # The second job's workers have time to spare, and make rows for the first.
        dataset = Samples(1000, delay=0.0002)
        with noted(), DataLoader(dataset, 20, True, num_workers=1, share="s", seed=number) as made:
            batches = iter(made)
            next(batches)
            meet()
            if number == 0:
                list(batches), list(made), list(made)
            meet()
            [feed] = feeds()
            meet()
        return feed

    feed = together(job)[0]
    assert feed["hits"] == 0 and feed["delivered"] > 3000 and feed["checked"] <= 64
