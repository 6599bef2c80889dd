"""No result that consumed a random number is stored, and one that seeded itself is."""

import os
import random
import secrets
import tempfile
import uuid

import cv2
import numpy as np
import pytest
import torch
from cache_tools import entries
from cv2 import randu

import potluck

pytestmark = pytest.mark.slow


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
    assert entries(cache_dir) == 0


def draws_then_seeds():
    is_rare = random.random() < 1e-9
    random.seed(0)
    return is_rare


def draws_and_puts_back():
    with torch.random.fork_rng([]):
        return torch.rand(()) < 1e-9


def seeds_from_the_system():
    np.random.seed()
    return np.random.rand() < 1e-9


UNSTORED = {
    "rarely": lambda: random.random() < 1e-9,
    "before seeding": draws_then_seeds,
    "and puts the state back": draws_and_puts_back,
    "after seeding from the system": seeds_from_the_system,
    "a new NumPy generator": lambda: np.random.default_rng().random() < 1e-9,
    "a new RandomState": lambda: np.random.RandomState().rand() < 1e-9,
    "a new Random": lambda: random.Random().random() < 1e-9,
    "the system": lambda: len(os.urandom(1)),
    "secrets": lambda: secrets.randbelow(1 << 60) == 0,
    "a UUID": lambda: uuid.uuid4().version,
    "the worker's seed": lambda: np.random.default_rng(torch.initial_seed()).random() < 1e-9,
    "OpenCV": lambda: cv2.randn(np.zeros(1), 0, 1).item() > 99,
    "OpenCV under another name": lambda: randu(np.zeros(1), 0, 1).item() > 99,
    "OpenCV in a list": lambda steps=(cv2.randu,): steps[0](np.zeros(1), 0, 1).item() > 99,
}


@pytest.mark.parametrize("version", [None, "1"])
@pytest.mark.parametrize("way", UNSTORED)
def test_a_draw_is_never_stored_however_little_it_matters(way, version, cache_dir):
    cached = potluck.cache(UNSTORED[way], version=version)
    with pytest.warns(UserWarning, match="takes random numbers") as caught:
        assert len({bool(cached()) for _ in range(3)}) == 1
    assert (len(caught), cached.stats().hits, entries(cache_dir)) == (1, 0, 0)


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    cv2.setRNGSeed(seed)


def draw_all():
    from_opencv = cv2.randu(np.zeros(1), 0, 1).item()
    return random.random(), np.random.rand(), torch.rand(()).item(), from_opencv


def test_only_the_calls_that_draw_are_left_out_and_they_draw_as_without_the_cache():
    def sometimes(index):
        return index % 2 and draw_all()[0] < 1e-9

    def seeded_run(function):
        seed_all(5)
        return [(function(index % 10), draw_all()) for index in range(20)]

    cached = potluck.cache(sometimes, version="1")
    with pytest.warns(UserWarning, match="takes random numbers"):
        assert seeded_run(cached) == seeded_run(sometimes)
    assert cached.stats().hits == 5


def seeds_everything(index):
    seed_all(index)
    return draw_all()


def seeds_and_puts_back(index):
    state = np.random.get_state()
    np.random.seed(index)
    value = np.random.rand()
    np.random.set_state(state)
    return value


def seeds_a_new_one_later(index):
    generator = random.Random()
    generator.seed(index)
    return generator.random()


def names_a_temporary_file(index):
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile(dir=folder):
        return index


SEEDED = {
    "the global ones": seeds_everything,
    "and puts the state back": seeds_and_puts_back,
    "a new NumPy generator": lambda index: np.random.default_rng(index).random(),
    "a new RandomState": lambda index: np.random.RandomState(index).rand(),
    "a new Random": lambda index: random.Random(index).random(),
    "a new Random later": seeds_a_new_one_later,
    "a new torch generator": lambda index: torch.Generator().manual_seed(index).initial_seed(),
    "a temporary name": names_a_temporary_file,
}


@pytest.mark.parametrize("version", [None, "1"])
@pytest.mark.parametrize("way", SEEDED)
def test_a_call_that_seeds_itself_is_stored_and_leaves_the_generators_as_it_would(way, version):
    def seeded_run(function):
        seed_all(0)
        return [(function(index), draw_all()) for index in range(3)]

    cached = potluck.cache(SEEDED[way], version=version)
    outer = potluck.cache(lambda index: cached(index), version="outer")
    expected = seeded_run(SEEDED[way])
    assert [seeded_run(it) for it in (cached, cached, outer, outer)] == [expected] * 4
    assert (cached.stats().misses, outer.stats().misses) == (3, 3)
