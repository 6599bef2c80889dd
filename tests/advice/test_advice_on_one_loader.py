"""A loader's error or warning is gone, and its batches are right, once the advice is followed."""

import os
import random
import time

import pytest
import torch
from advice_tools import MANY_HITS, Told, loader, sweep
from torch.utils import data

from forked import together
from harness import TrainerError
from potluck import DataLoader, TaskPool
from potluck.errors import PotluckError
from samples import Samples, assert_exact, one_pass

WEIGHT = torch.ones(4, requires_grad=True)


class Made:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.make(index)


class Wrapped(data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


def count(dataset, *arguments, **options):
    return len(list(DataLoader(dataset, *arguments, **options)))


def pipe():
    return data.datapipes.iter.IterableWrapper(range(4))


def scaled(index):
    return WEIGHT[index] * 2


# The advice, what raises it, and what reads four batches after following it.
ERRORS = {
    "wrap it in an IterableDataset": (lambda: count(pipe()), lambda: count(Wrapped(pipe()))),
    "cannot be collated by default; pass a collate_fn": (
        lambda: count([None] * 4, output="numpy"),
        lambda: count([None] * 4, output="numpy", collate_fn=list),
    ),
    "unequal length; pass a collate_fn": (
        lambda: count([[1], [1, 2]] * 4, 2, output="numpy"),
        lambda: count([[1], [1, 2]] * 4, 2, output="numpy", collate_fn=list),
    ),
    "Detach it": (
        lambda: count(Made(scaled), num_workers=1),
        lambda: count(Made(lambda index: scaled(index).detach()), num_workers=1),
    ),
    "or use num_workers=0": (
        lambda: count(Made(scaled), num_workers=1),
        lambda: count(Made(scaled), num_workers=0),
    ),
    "order='any' needs a uniform shuffle or independent draws: shuffle=True": (
        lambda: count(range(4), order="any"),
        lambda: count(range(4), order="any", shuffle=True),
    ),
}


@pytest.mark.parametrize("advice", ERRORS)
def test_an_error_is_gone(advice):
    before, after = ERRORS[advice]
    with pytest.raises(Exception, match=advice):
        before()
    assert after() == 4


class Drawing(Samples):
    def __init__(self):
        super().__init__(16)
        self.random = random.Random(0)

    def __getitem__(self, index):
        return self.random.getrandbits(60)


def seed_dataset(worker):
    data.get_worker_info().dataset.random.seed(data.get_worker_info().seed)


@pytest.mark.parametrize("followed", [{"worker_init_fn": seed_dataset}, {"seed": 1}])
def test_workers_that_draw_alike(followed):
    def read(**options):
        with Told() as told:
            draws = set(DataLoader(Drawing(), None, num_workers=2, **options))
        return len(draws), "Seed it in worker_init_fn, or pass seed=" in told.text

    assert (read(), read(**followed)) == ((8, True), (16, False))


@pytest.mark.parametrize("is_followed", [False, True])
def test_a_sampler_that_stays_at_its_epoch(is_followed):
    sampler = data.DistributedSampler(range(100), 2, 0)
    sharded, passes = DataLoader(range(100), None, sampler=sampler), set()
    with Told() as told:
        for epoch in range(2):
            sampler.set_epoch(epoch * is_followed)
            passes.add(tuple(sharded))
    assert ("Call set_epoch(epoch)" in told.text) != is_followed
    assert len(passes) == 1 + is_followed


@pytest.mark.parametrize("is_followed", [False, True])
def test_a_stream_that_every_worker_reads_in_full(is_followed):
    class Stream(data.IterableDataset):
        def __len__(self):
            return 8

        def __iter__(self):
            return iter(range(data.get_worker_info().id, 8, 2) if is_followed else range(8))

    with Told() as told:
        samples = list(DataLoader(Stream(), None, num_workers=2))
    assert ("must yield only its own part" in told.text) != is_followed
    assert len(samples) == (8 if is_followed else 16)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_is_dear_to_check_for_edits(workers, monkeypatch):
    monkeypatch.setattr("potluck._loader.live_dataset._AFFORDABLE_SECONDS", 0)
    dataset = Samples()
    dataset.table = [{index} for index in range(1000)]
    hits, told = sweep(lambda n: loader(dataset, batch_size=1, num_workers=workers), passes=1)
    assert ("With num_workers=1 there is no need to look" in told) == (workers == 0)
    assert (hits > MANY_HITS) == (workers == 1)


def state_after_one_batch(of):
    next(iter(of))
    return of.state_dict()


def test_a_state_of_a_dataset_that_only_looks_different():
    state = state_after_one_batch(DataLoader(Samples(width=16), 8))
    with pytest.raises(ValueError, match="the same data, vouch for that with fingerprint="):
        DataLoader(Samples(width=17), 8).load_state_dict(state)
    vouched = DataLoader(Samples(width=17), 8, fingerprint="v1")
    vouched.load_state_dict(state)
    assert len(one_pass(vouched)) == 192


def test_a_state_of_another_sampler():
    def resume(batch_size):
        resumed = DataLoader(Samples(), batch_size)
        resumed.load_state_dict(state_after_one_batch(DataLoader(Samples(), 8)))
        return one_pass(resumed)

    with pytest.raises(ValueError, match="Use the same sampler, batch size and seed"):
        resume(10)
    assert len(resume(8)) == 192


def test_a_state_of_another_rank():
    def of_rank(rank):
        return DataLoader(Samples(), 8, sampler=data.DistributedSampler(Samples(), 2, rank))

    states = [state_after_one_batch(of_rank(rank)) for rank in range(2)]
    with pytest.raises(ValueError, match="Load the rank's own state, or a list of all"):
        of_rank(1).load_state_dict(states[0])
    for state in (states[1], states):
        (resumed := of_rank(1)).load_state_dict(state)
        assert len(one_pass(resumed)) == 92


def test_a_record_that_exists(tmp_path):
    assert count(range(4), record=tmp_path / "a") == 4
    with pytest.raises(ValueError, match="a path of its own"):
        count(range(4), record=tmp_path / "a")
    assert count(range(4), record=tmp_path / "b") == 4


def test_a_pass_that_was_begun_before_a_fork():
    def child(number, meet):
        with pytest.raises(PotluckError, match=r"call iter\(loader\) again in the child"):
            list(batches)
        return one_pass(of_parent)

    batches = iter(of_parent := DataLoader(Samples(), 8, num_workers=1))
    assert_exact(together(child, 1), 200)


def test_a_task_of_an_unknown_kind():
    with pytest.raises(ValueError, match="pass wait="):
        TaskPool().add("worker", "task")
    pool = TaskPool(wait=lambda handles, timeout: (handles, []))
    pool.add("worker", "task")
    assert list(pool.completed()) == [("worker", "task")]


class Stuck(data.IterableDataset):
    def __iter__(self):
        yield time.sleep(3600)


@pytest.mark.lengthy
def test_a_stream_that_hangs(caplog):
    """The worker of a stream cannot be replaced, unlike that of a map-style dataset."""

    def stop(record):
        if "timeout=" in record.getMessage():
            raise InterruptedError(record.getMessage())

    caplog.handler.addFilter(stop)
    try:
        with pytest.raises(InterruptedError, match="timeout= would make that an error"):
            count(Stuck(), num_workers=1)
    finally:
        caplog.handler.removeFilter(stop)
    with pytest.raises(PotluckError, match="timed out"):
        count(Stuck(), num_workers=1, timeout=0.2)


def test_a_runtime_directory_that_others_may_write_to(potluck_dir, monkeypatch):
    os.chmod(potluck_dir, 0o777)
    hits, told = sweep(lambda n: loader())
    assert hits == 0 and "(chmod 700). Set POTLUCK_DIR to a local directory of your own" in told
    with monkeypatch.context() as changed:
        changed.setenv("POTLUCK_DIR", f"{potluck_dir}/own")
        assert sweep(lambda n: loader(), passes=1)[0] > MANY_HITS
    os.chmod(potluck_dir, 0o700)
    assert sweep(lambda n: loader(), passes=1)[0] > MANY_HITS


def test_a_generator_without_torch(start):
    with pytest.raises(TrainerError, match="torch is not installed; use seed"):
        start(has_torch=False, generator=0).answer()
    first, second = (start(has_torch=False, share=None, seed=0).finish() for _ in range(2))
    assert first == second
