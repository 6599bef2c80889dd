"""A function that the cache refuses, or does not help, has hits once the advice is followed."""

import functools
import os
import random
import shutil
import socket
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from advice_tools import Told
from torch.utils import data

from compiled_readers import map_in_c, read_in_c
from potluck import cache

WEIGHT = torch.ones(1, requires_grad=True)


def square(number):
    return number * number


class Squares(data.IterableDataset):
    def __iter__(self):
        return map(square, range(8))


class Holder:
    def __init__(self, held):
        self.held = held

    def __call__(self, number):
        return number


class Visited(Holder):
    def __call__(self, number):
        self.held += 1
        return number


class Declared:
    def __potluck_fingerprint__(self):
        return "v1"


class DeclaredHolder(Declared, Holder):
    pass


class DeclaredVisited(Declared, Visited):
    pass


class OnDevice(torch.Tensor):
    """Stands in for a GPU's tensor. One on the device "meta" has no values to bring to the CPU."""

    is_cpu, device = False, torch.device("cuda:0")

    def cpu(self):
        return torch.tensor(self.tolist())


def on_device(number):
    return torch.tensor([number]).as_subclass(OnDevice)


def hits_of(function, arguments=range(40), **options):
    """The hits of a second round of calls, and all that the cache said."""
    with Told() as told:
        cached = cache(function, **options)
        for argument in [*arguments, *arguments]:
            cached(argument)
    return cached.stats().hits, told.text


def follow(advice, before, after):
    (hits, told), (hits_after, told_after) = before, after
    assert advice in told and advice not in told_after
    assert hits_after > hits


UNCACHED = {
    "Use torch.no_grad()": (lambda n: WEIGHT * n, torch.no_grad()(lambda n: WEIGHT * n)),
    "Return it with .cpu()": (on_device, lambda n: on_device(n).cpu()),
    "give it a generator with a seed": (
        lambda n: n + 0 * random.random(),
        lambda n: n + 0 * random.Random(n).random(),
    ),
    "Keep that state elsewhere": (Visited(0), Holder(0)),
    "leave it out with a __potluck_fingerprint__ method": (Visited(0), DeclaredVisited(0)),
}


@pytest.mark.parametrize("advice", UNCACHED)
def test_a_function_that_is_not_cached(advice):
    follow(advice, *(hits_of(function, version="1") for function in UNCACHED[advice]))


@pytest.mark.parametrize(
    ("advice", "refused", "function"),
    [
        ("Cache the function that prepares one sample", Squares(), square),
        ("Cache the deterministic steps alone", lambda n: square(n) + random.random(), square),
    ],
)
def test_a_function_that_is_refused(advice, refused, function):
    with pytest.raises(ValueError, match=advice):
        hits_of(refused)
    assert hits_of(function, version="1")[0] == 40


def test_the_order_of_decorators():
    with pytest.raises(ValueError, match=r"put @staticmethod above @potluck\.cache"):
        cache(staticmethod(square))

    class Maths:
        squared = staticmethod(cache(square, version="1"))

    assert Maths().squared(3) == Maths.squared(3) and Maths.squared.stats().hits == 1


def test_an_opaque_holder():
    with socket.socket() as held:
        results = [hits_of(kind(held)) for kind in (Holder, DeclaredHolder)]
    follow("give its holder a __potluck_fingerprint__ method", *results)


def test_an_open_file_as_the_argument():
    with open(__file__) as file:
        before = hits_of(lambda it: it.name, [file], version="1")
    follow("Pass its path", before, hits_of(os.path.getsize, [__file__], version="1"))


def test_a_file_that_changed_while_it_was_open(tmp_path):
    def reader(file):
        return cache(lambda: (file.seek(0), file.read())[1], version="1")

    (tmp_path / "labels").write_text("old")
    with open(tmp_path / "labels") as file, Told() as told:
        (cached := reader(file))()
        (tmp_path / "labels").write_text("new")
        cached()
    assert "Open the file again, and wrap the function anew" in told.text
    with open(tmp_path / "labels") as file:
        cached = reader(file)
        assert {cached() for _ in range(3)} == {"new"} and cached.stats().hits


def test_a_limit_that_is_too_low_or_has_no_unit():
    with pytest.raises(ValueError, match='Give it with a unit, such as "50GB"'):
        cache(square, limit=50)
    results = [
        hits_of(lambda n: np.full(10_000, n), version="1", limit=limit) for limit in ("1MB", "50GB")
    ]
    follow("To keep them all, raise limit=", *results)


def test_a_result_that_repeats_only_roughly():
    def job(noise, **options):
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + noise)
        try:
            return hits_of(lambda n: n + 1e-9 * sys.getrecursionlimit(), **options)
        finally:
            sys.setrecursionlimit(limit)

    job(0), job(0, version="1")
    follow("If it only repeats roughly, as on a GPU, give version=", job(1), job(1, version="1"))


def test_a_long_call_that_loads_something(monkeypatch):
    class Lazy(Holder):
        def __call__(self, number):
            self.held = self.held or [1]
            time.sleep(0.001)
            return number

    monkeypatch.setattr("potluck._cache.calls._LONG_CALL_NANOSECONDS", 0)
    results = [hits_of(Lazy(held), [0], version=str(held)) for held in (None, [1])]
    follow("Load that before the first call", *results)


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{index}.txt" for index in range(300)]
    for path in paths:
        path.write_text("1")
    return paths


@pytest.mark.parametrize(
    ("limit", "advice"),
    [
        ("held_files.MAX_NAMED_FILES", "Cache a function that takes one file's path"),
        ("bookkeeping._ALLOWED_NANOSECONDS", "takes what it needs as arguments, such as one path"),
    ],
)
def test_a_folder_that_is_too_large(limit, advice, files, tmp_path, monkeypatch):
    monkeypatch.setattr(f"potluck._cache.{limit}", 100)
    if "NAMED" in limit:
        before = hits_of(lambda n: read_in_c(tmp_path / f"{n}.txt"), version="1")
    else:
        arguments = [(tmp_path, index) for index in range(300)]
        before = hits_of(lambda it: map_in_c(it[0] / f"{it[1]}.txt"), arguments, version="1")
    monkeypatch.setattr("potluck._cache.bookkeeping._ALLOWED_NANOSECONDS", 10**10)
    follow(advice, before, hits_of(read_in_c, files, version="1"))


def test_a_function_that_keeps_many_files_in_memory(files):
    remembered = functools.cache(Path.read_text)
    backwards = str(files[0].parent)[::-1].replace("/", "|")

    def path_of(index):
        return backwards[::-1].replace("|", "/") + f"/{index}.txt"

    before = hits_of(lambda index: remembered(Path(path_of(index % 20))), version="1")
    follow("Cache the function that reads one file", before, hits_of(Path.read_text, files))


def test_a_folder_that_others_may_write_to(cache_dir):
    hits_of(square)
    [root] = cache_dir.iterdir()
    root.chmod(0o777)
    before = hits_of(square, version="1")
    shutil.rmtree(root)
    follow(f"its folder {root.name}, so delete that", before, hits_of(square, version="1"))
