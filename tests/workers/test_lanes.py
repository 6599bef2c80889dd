"""Unshared workers draw as torch's do, and go on from there after a death or a resume."""

import itertools
import json
import multiprocessing
import os
import random
import signal

import numpy as np
import pytest
import torch
from torch.utils import data

from forked import noted
from potluck import DataLoader

WORKERS = pytest.mark.parametrize(
    "options",
    [{}, {"persistent_workers": True}, {"collate_fn": torch.stack}],
    ids=["plain", "persistent", "collated"],
)


class Drawing:
    """Each sample draws from every kind of generator, or only now and then from some."""

    def __init__(self, length=48, kills_at=None):
        self.length, self.kills_at = length, kills_at
        self.held = [random.Random(), np.random.default_rng(), torch.Generator()]
        self.late = None

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.late is None:
            self.late = np.random.RandomState(torch.initial_seed() % 2**32)
        # A normal deviate comes in pairs, of which a generator keeps the second.
        draws = [random.gauss(0, 1), np.random.normal(), self.late.normal()] * (index % 5 < 2)
        draws += [torch.rand(()).item(), self.held[0].random(), self.held[1].random()]
        draws += [torch.rand((), generator=self.held[2]).item()]
        if self.kills_at and index % 16 == 9 and not (self.kills_at / str(index)).exists():
            (self.kills_at / str(index)).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.tensor([index, sum(draws)], dtype=torch.float64)


def seed_held(_):
    info = data.get_worker_info()
    for generator in info.dataset.held[::2]:
        getattr(generator, "manual_seed", generator.seed)(info.seed)
    info.dataset.held[1] = np.random.default_rng(info.seed)


def make(cls=DataLoader, dataset=None, **options):
    generator = torch.Generator().manual_seed(1)
    options = {"num_workers": 2, "worker_init_fn": seed_held, "generator": generator, **options}
    return cls(dataset or Drawing(), 3, shuffle=True, **options)


def read(loader, count=None, epochs=3):
    first = loader.state_dict()["epoch"] if isinstance(loader, DataLoader) else 0
    batches = (batch.tolist() for _ in range(first, epochs) for batch in loader)
    return list(itertools.islice(batches, count))


def resumed(loader, successor):
    successor.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    return successor


@pytest.mark.lengthy
@WORKERS
def test_a_successor_goes_on_with_the_draws_of_a_dead_worker(options, tmp_path, caplog):
    dying = make(dataset=Drawing(kills_at=tmp_path), **options)
    assert read(dying) == read(make(data.DataLoader, **options))
    assert caplog.text.count("was killed by signal 9") == 3


@pytest.mark.lengthy
@WORKERS
@pytest.mark.parametrize("stop", [1, 7, 16, 17, 28])
def test_a_resumed_run_has_torchs_bits(options, stop):
    first = make(**options)
    seen = read(first, stop)
    second = resumed(first, make(**options))
    seen += read(second, 2)
    assert seen + read(resumed(second, make(**options))) == read(make(data.DataLoader, **options))


class Mosaic:
    def __init__(self):
        self.earlier = []

    def __len__(self):
        return 48

    def __getitem__(self, index):
        self.earlier.append(index)
        return index * 100 + random.choice(self.earlier)


@pytest.mark.parametrize("stop", [3, 9])
def test_a_resumed_pass_has_the_history_of_its_workers(stop):
    def mosaic(cls=DataLoader):
        return make(cls, Mosaic(), worker_init_fn=None)

    first = mosaic()
    seen = read(first, stop)
    assert seen + read(resumed(first, mosaic())) == read(mosaic(data.DataLoader))


def test_a_dataset_that_begins_to_change_after_one_resume_survives_a_second():
    class Remembering(Mosaic):
        def __getitem__(self, index):
            self.earlier.append(index)
            return random.random()

    def remembering(cls=DataLoader):
        return make(cls, Remembering(), worker_init_fn=None)

    first = remembering()
    seen = read(first, 1)
    second = resumed(first, remembering())
    seen += read(second, 8)
    assert seen + read(resumed(second, remembering())) == read(remembering(data.DataLoader))


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_the_rest_of_a_pass_keeps_its_number_of_workers(workers):
    first = make()
    seen = read(first, 5)
    second = resumed(first, make(num_workers=workers))
    assert seen + read(second, epochs=1) == read(make(data.DataLoader), epochs=1)


def test_a_state_from_between_iter_and_next_has_the_draws_of_iter():
    loader = DataLoader(Drawing(), 3, True, num_workers=2, worker_init_fn=seed_held)
    batches = iter(loader)
    successor = DataLoader(Drawing(), 3, True, num_workers=2, worker_init_fn=seed_held)
    assert read(resumed(loader, successor), epochs=1) == [batch.tolist() for batch in batches]


def test_without_workers_the_script_may_draw_between_iter_and_next():
    loader = DataLoader(range(30), 3, shuffle=True)
    batches = iter(loader)
    torch.rand(5)
    next(batches)
    successor = resumed(loader, DataLoader(range(30), 3, shuffle=True))
    assert read(successor, epochs=1) == [batch.tolist() for batch in batches]


class Failing(Drawing):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index == 4:
            raise LookupError(index)
        return sample


def test_a_lost_batch_does_not_shift_the_draws_of_a_resumed_pass():
    def attempts(batches):
        while True:
            try:
                yield next(batches).tolist()
            except LookupError:
                yield None
            except StopIteration:
                return

    def build():
        return DataLoader(Failing(), 3, num_workers=2, worker_init_fn=seed_held)

    rest = attempts(iter(loader := build()))
    assert [batch is None for batch in itertools.islice(rest, 2)] == [False, True]
    # The batch that was lost is tried again first.
    assert list(attempts(iter(resumed(loader, build())))) == [None, *rest]


@pytest.mark.lengthy
def test_substitutes_repeat_and_leave_the_other_batches_alone():
    def run(stop):
        first, second = (make(dataset=Failing(), on_error="skip") for _ in range(2))
        return read(first, stop) + read(resumed(first, second))

    assert run(3) == run(21)
    assert read(make(on_error="skip")) == read(make(data.DataLoader))


class Tiny:
    def __init__(self, scale=None):
        self.scale = scale

    def __len__(self):
        return 5000

    def __getitem__(self, index):
        return self.scale.value if self.scale else random.random()


class Counting:
    """A sampler that shows how far it has been read."""

    def __init__(self, monkeypatch):
        self.read = 0
        monkeypatch.setattr(data.SequentialSampler, "__iter__", lambda _: self.indices())

    def indices(self):
        for self.read in range(5000):
            yield self.read


def test_batches_that_were_prefetched_beyond_torchs_leave_no_trace(monkeypatch):
    monkeypatch.setattr("potluck._loader.prefetch._FAST_PER_SECOND", 0)
    monkeypatch.setattr("potluck._loader.prefetch._EXTRA_SECONDS", 1000)
    sampler = Counting(monkeypatch)

    def run(cls):
        torch.manual_seed(0)
        loader = cls(Tiny(), None, num_workers=2, persistent_workers=True)
        abandoned = list(itertools.islice(loader, 200))
        return sampler.read, abandoned + list(itertools.islice(loader, 20))

    (our_reach, ours), (their_reach, theirs) = run(DataLoader), run(data.DataLoader)
    assert our_reach > their_reach + 20
    assert ours == theirs


def test_a_value_in_shared_memory_shows_as_soon_as_under_torch():
    scale = multiprocessing.Value("i", 0)
    batches = iter(DataLoader(Tiny(scale), None, num_workers=1))
    list(itertools.islice(batches, 300))
    scale.value = 1
    assert list(itertools.islice(batches, 2, 10)) == [1] * 8


@pytest.mark.parametrize(
    ("options", "warnings"),
    [({"worker_init_fn": None}, 1), ({}, 0), ({"worker_init_fn": None, "num_workers": 1}, 0)],
    ids=str,
)
def test_a_held_generator_that_repeats_gets_one_warning(options, warnings):
    with noted(UserWarning) as texts:
        read(make(**options))
    assert len(texts) == warnings and all("seed=" in text for text in texts)


def test_seed_does_what_that_warning_says():
    class Held:
        generator = random.Random(0)

        def __len__(self):
            return 48

        def __getitem__(self, _):
            return self.generator.random()

    with noted(UserWarning) as texts:
        draws = list(DataLoader(Held(), None, num_workers=2, seed=0))
    assert len(set(draws)) == 48 and not texts


class Permuted:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        image = np.arange(24, dtype=np.float32).reshape(2, 4, 3).transpose(2, 0, 1)
        return torch.from_numpy(image), image


class Box:
    def __init__(self, samples):
        self.images = torch.stack([image for image, _ in samples]).permute(0, 2, 3, 1)


def channels_last(samples):
    return [data.default_collate(samples)[0].contiguous(memory_format=torch.channels_last)]


@pytest.mark.parametrize(
    "options",
    [{"batch_size": None}, {}, {"collate_fn": channels_last}, {"collate_fn": Box}],
    ids=["unbatched", "default", "channels_last", "object"],
)
def test_a_batch_has_the_memory_layout_of_torchs(options):
    def tensors(cls):
        batch = next(iter(cls(Permuted(), **{"batch_size": 2, **options}, num_workers=1)))
        return [
            (it.stride(), it.tolist()) for it in getattr(batch, "__dict__", {}).values() or batch
        ]

    assert tensors(DataLoader) == tensors(data.DataLoader)


def test_get_iterator_gives_new_workers_over_an_endless_batch_sampler():
    """Ultralytics ends its mosaics so."""

    def run(cls):
        torch.manual_seed(0)
        loader = cls(dataset := Drawing(), 3, True, num_workers=2, worker_init_fn=seed_held)
        whole = itertools.chain.from_iterable(itertools.repeat(loader.batch_sampler))
        object.__setattr__(loader, "batch_sampler", whole)
        seen = [batch.tolist() for batch in itertools.islice(iter(loader), 20)]
        dataset.length = 9
        return seen + [batch.tolist() for batch in itertools.islice(loader._get_iterator(), 20)]

    assert run(DataLoader) == run(data.DataLoader)


def test_more_workers_than_cpus_get_torchs_warning():
    with pytest.warns(UserWarning, match="suggested max number of worker"):
        DataLoader(range(4), num_workers=os.cpu_count() + 1)
