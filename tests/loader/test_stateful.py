"""Datasets and samplers with a `state_dict` of their own resume without being read again."""

import itertools
import json
import random

import pytest
import torch
from torch.utils import data

from potluck import DataLoader, get_worker_info


class Counting:
    """Shuffles anew each epoch, and begins again by itself once it has reached its end."""

    def __init__(self, length, log=None):
        self.length, self.log, self.epoch, self.position = length, log, 0, 0

    def order(self):
        info = get_worker_info()
        own = range(self.length)[info.id :: info.num_workers] if info else range(self.length)
        return random.Random(self.epoch).sample(own, len(own))

    def __iter__(self):
        for key in self.order()[self.position :]:
            self.position += 1
            if self.log:
                with open(self.log, "ab") as log:
                    log.write(b".")
            yield key
        self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "position": torch.tensor(self.position)}

    def load_state_dict(self, state):
        self.epoch, self.position = state["epoch"], int(state["position"])


class Resuming(Counting):
    """Stays at its end, and uses a loaded state once, as Hugging Face's streams do."""

    loaded = None

    def __iter__(self):
        self.epoch, self.position = self.loaded or (self.epoch + 1, 0)
        self.loaded = None
        for key in self.order()[self.position :]:
            self.position += 1
            yield key

    def load_state_dict(self, state):
        is_fresh = state["epoch"] == 0
        self.loaded = None if is_fresh else (state["epoch"], int(state["position"]))


class Cursor:
    def __init__(self, keys):
        self.keys, self.position = keys, 0

    def __next__(self):
        self.position += 1
        if self.position > len(self.keys):
            raise StopIteration
        return self.keys[self.position - 1]

    def __iter__(self):
        return self

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class WithCursor:
    """Only its iterator has a state."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return Cursor(Counting(self.length).order())


class Pairs(Counting):
    def __iter__(self):
        return ([key, key] for key in super().__iter__())


def read(loader, batches=None):
    """The batches of three epochs from where the loader is, or only the first so many."""
    epochs = range(loader.state_dict()["epoch"], 3)
    everything = (batch.tolist() for _ in epochs for batch in loader)
    return list(itertools.islice(everything, batches))


def resumed(make, loader):
    state, successor = json.loads(json.dumps(loader.state_dict())), make()
    loader.close()
    successor.load_state_dict(state)
    return successor


def assert_resumes_anywhere(make):
    expected = read(make())
    epoch = len(expected) // 3
    for stop in (0, 1, epoch - 1, epoch, epoch + 1):
        loader = make()
        seen = read(loader, stop)
        loader = resumed(make, resumed(make, loader))
        seen += read(loader, 1)
        assert seen + read(resumed(make, loader)) == expected, stop
    loader = make()
    seen = [batch.tolist() for batch in loader]
    assert seen + read(resumed(make, resumed(make, loader))) == expected


WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def lengthy_with_workers(choices):
    return [pytest.param(it, marks=pytest.mark.lengthy if it else ()) for it in choices]


@pytest.mark.parametrize("options", lengthy_with_workers(WORKERS), ids=str)
@pytest.mark.parametrize("length", [12, 13])
@pytest.mark.parametrize("kind", [Counting, Resuming, WithCursor])
def test_a_stream(kind, length, options):
    assert_resumes_anywhere(lambda: DataLoader(kind(length), 3, **options))


@pytest.mark.parametrize("options", lengthy_with_workers([{}, {"num_workers": 1}]), ids=str)
@pytest.mark.parametrize("length", [12, 13])
@pytest.mark.parametrize("kind", [Counting, Resuming, WithCursor])
def test_a_sampler(kind, length, options):
    assert_resumes_anywhere(lambda: DataLoader(range(20), 3, sampler=kind(length), **options))


@pytest.mark.parametrize(
    "options", lengthy_with_workers([{}, {"num_workers": 1, "share": "s"}]), ids=str
)
def test_a_batch_sampler(options):
    assert_resumes_anywhere(lambda: DataLoader(range(20), batch_sampler=Pairs(5), **options))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("is_stream", [True, False])
def test_nothing_is_read_again(tmp_path, workers, is_stream):
    def make():
        source = Counting(600, tmp_path / "log")
        if is_stream:
            return DataLoader(source, 10, num_workers=workers)
        return DataLoader(range(600), 10, sampler=source, num_workers=workers)

    loader = make()
    read(loader, 50)
    loader = resumed(make, loader)
    (tmp_path / "log").unlink()
    assert len(list(loader)) == 10 and (tmp_path / "log").stat().st_size == 100
    assert loader.stats().delivered == 100


class Staged(data.Dataset):
    stage = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.stage

    def state_dict(self):
        return {"stage": self.stage}

    def load_state_dict(self, state):
        self.stage = state["stage"]


def test_a_map_style_dataset():
    loader = DataLoader(Staged(), 2, num_workers=1)
    loader.dataset.stage = 3
    read(loader, 1)
    assert read(resumed(lambda: DataLoader(Staged(), 2, num_workers=1), loader), 1) == [[3, 3]]


class Unstorable(Counting):
    def state_dict(self):
        return {"rng": random.Random(0)}


def test_a_state_that_is_not_plain_data_falls_back_to_reading_again(caplog):
    def make():
        return DataLoader(Unstorable(12), 3)

    loader = make()
    seen = read(loader, 2)
    assert seen + read(resumed(make, loader), 2) == read(make(), 4)
    assert "reads from its start instead" in caplog.text


def test_another_number_of_workers_is_refused():
    loader = DataLoader(Counting(12), 3, num_workers=2)
    read(loader, 1)
    with pytest.raises(ValueError, match=r"2 workers .* num_workers=1"):
        read(resumed(lambda: DataLoader(Counting(12), 3, num_workers=1), loader))
