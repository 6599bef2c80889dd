"""A cached dataset that a worker reads directly, where the rows of a batch share some checks."""

import builtins
import random

import numpy as np
import pytest
from cache_tools import Ramps

import harness
import potluck
from potluck._cache.identity import Identity
from potluck._samples.unwritten import Accepted

ROWS = 12


def in_one_batch(cached, indices=range(ROWS)):
    with Accepted(cached):
        return [cached[index] for index in indices]


class Rows:
    def __len__(self):
        return ROWS


class DrawsOnce(Rows):
    def __getitem__(self, index):
        random.random() if index == 5 else None
        return index


class ReplacesItsGenerator(Rows):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        if index == 4:
            self.generator = np.random.default_rng(1)
        self.generator.random() if index == 5 else None
        return index


@pytest.mark.parametrize("dataset", [DrawsOnce, ReplacesItsGenerator])
def test_only_the_row_that_draws_is_left_out(dataset):
    cached = potluck.cache(dataset(), version="1")
    with pytest.warns(UserWarning, match="takes random numbers"):
        assert in_one_batch(cached) == list(range(ROWS))
    in_one_batch(cached)
    assert cached.stats().hits == ROWS - 1


def test_a_row_after_a_miss_still_hits(tally):
    cached = potluck.cache(Ramps(tally), version="1")
    in_one_batch(cached, range(0, ROWS, 2))
    tally.take()
    in_one_batch(cached)
    assert tally.take() == cached.stats().hits == ROWS // 2


@pytest.mark.parametrize("options", [{}, {"seed": 3}], ids=["as torch", "each row seeded"])
def test_the_loaders_own_seeding_is_no_draw(tally, options):
    cached = potluck.cache(Ramps(tally, length=40), version="1")
    with potluck.DataLoader(cached, 10, num_workers=1, **options) as loader:
        assert len([*loader, *loader]) == 8
    assert tally.take() == cached.stats().hits == 40
    assert "40 hits, 40 misses" in harness.potluck("cache")


class FailsLate(Rows):
    def __getitem__(self, index):
        return 1 / (5 - index)


def test_the_originals_are_back_after_a_batch_that_fails():
    originals = builtins.open, random.seed, vars(random.Random)["seed"]
    with pytest.raises(ZeroDivisionError):
        in_one_batch(potluck.cache(FailsLate()))
    now = builtins.open, random.seed, vars(random.Random)["seed"]
    assert list(map(id, now)) == list(map(id, originals))


class NamesReplacedFunctions(Rows):
    def __init__(self, path):
        self.path, self.kind = path, random.Random

    def __getitem__(self, index):
        with open(self.path) as file:
            return file.read(), self.kind(index).random()


def test_a_replaced_function_is_no_change_to_the_dataset(tmp_path, monkeypatch):
    (tmp_path / "text").write_text("text")
    cached = potluck.cache(NamesReplacedFunctions(str(tmp_path / "text")))
    in_one_batch(cached, [0])
    looks, measure = [], Identity._measure
    monkeypatch.setattr(Identity, "_measure", lambda *it: looks.append(1) or measure(*it))
    for first in (1, 4, 7):
        in_one_batch(cached, range(first, first + 3))
    assert not looks
