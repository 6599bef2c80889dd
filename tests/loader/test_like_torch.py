"""Alone, Potluck gives what torch's DataLoader gives."""

import collections
import os
import random
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import tv_tensors

import potluck
from potluck import DataLoader
from potluck._loader import prefetch
from potluck._support.messages import Piece
from samples import Samples, assert_exact, one_pass, stack

Point = collections.namedtuple("Point", "x y")


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(ours, theirs)
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, collections.abc.Mapping):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other)
    else:
        assert ours == theirs


LEAVES = [
    lambda i: i,
    lambda i: i / 3,
    lambda i: i % 2 == 0,
    lambda i: i if i % 3 else 0.5,
    lambda i: f"é{i}",
    lambda i: b"x" * i,
    lambda i: np.float32(i),
    lambda i: np.bool_(i % 2),
    lambda i: np.array(i, np.int16),
    lambda i: np.arange(6, dtype=np.uint8).reshape(2, 3).T + i,
    lambda i: np.zeros((0, 2)),
    lambda i: np.full(2, i * 1j),
    lambda i: torch.tensor(i),
    lambda i: torch.arange(12.0).view(3, 4)[:, ::2] + i,
    lambda i: torch.full((3,), i, dtype=torch.bfloat16),
    lambda i: torch.full((2,), i, dtype=torch.float32 if i < 9 else torch.float64),
    lambda i: torch.empty(0),
    lambda i: tv_tensors.Image(torch.full((1, 2, 2), i)),
    lambda i: [i] * 40,
    lambda i: (),
]
# These need a collate_fn, and without one both loaders must raise the same kind of error.
AWKWARD = [
    lambda i: None,
    lambda i: torch.ones(i % 4, 2),
    lambda i: np.ones(i % 3),
    lambda i: [i] * (i % 3),
    lambda i: {i, -1},
    lambda i: np.array(["a"]),
]


def structure(rng, depth=3):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(AWKWARD if rng.random() < 0.06 else LEAVES)
    parts = [structure(rng, depth - 1) for _ in range(rng.randint(2, 3))]
    build = rng.choice(
        [
            tuple,
            list,
            lambda values: Point(*values[:2]),
            lambda values: dict(zip("zab", values, strict=False)),
            lambda values: collections.OrderedDict(enumerate(values)),
            lambda values: collections.UserDict(enumerate(values)),
        ]
    )
    return lambda i: build([part(i) for part in parts])


class Table:
    def __init__(self, make, length):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(int(index))


class BatchTable(Table):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Stream(data.IterableDataset):
    def __init__(self, make, length):
        self.make, self.length = make, length

    def __iter__(self):
        info = data.get_worker_info()
        # Uneven shares, so that workers end at different times.
        for index in range(self.length):
            if info is None or index * index % 7 % info.num_workers == info.id:
                yield self.make(index)


class EagerBatches:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter([part.numpy() for part in torch.randperm(self.length).split(5)])


def arguments(seed):
    rng = random.Random(seed)
    length = rng.randint(1, 30)
    dataset = rng.choice([Table, Table, BatchTable, Stream])(structure(rng), length)
    options = {"num_workers": rng.choice([0, 1, 2, 3]), "batch_size": rng.choice([None, 1, 4, 7])}
    options["drop_last"] = bool(options["batch_size"]) and rng.random() < 0.3
    options["collate_fn"] = rng.choice([None, None, lambda samples: samples])
    options["generator"] = rng.choice([None, torch.Generator().manual_seed(seed)])
    if options["num_workers"]:
        options["persistent_workers"] = rng.random() < 0.3
        options["prefetch_factor"] = rng.choice([None, 1, 4])
    if not isinstance(dataset, Stream):
        unbatched = {"batch_size": 1, "drop_last": False}
        options |= rng.choice(
            [
                {},
                {"shuffle": True},
                {"shuffle": True},
                {"sampler": data.WeightedRandomSampler([1.0] * length, 20)},
                {"sampler": data.SubsetRandomSampler(np.arange(length)[::2])},
                {"sampler": data.DistributedSampler(dataset, 3, 1, shuffle=False)},
                {"batch_sampler": EagerBatches(length), **unbatched},
            ]
        )
    return dataset, options


def outcome(cls, seed, **extra):
    dataset, options = arguments(seed)
    torch.manual_seed(seed)
    loader = cls(dataset, **options, **extra)
    try:
        passes = [list(loader), list(loader)]
    except (TypeError, RuntimeError) as error:
        return type(error).__name__
    return passes, torch.rand(1), options["generator"] and options["generator"].get_state()


@pytest.mark.lengthy
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("seed", range(80))
def test_random_structures_and_arguments(seed):
    theirs = outcome(data.DataLoader, seed)
    assert_same(outcome(DataLoader, seed), theirs)
    if seed % 3 == 0 and not isinstance(arguments(seed)[0], Stream):
        assert_same(outcome(DataLoader, seed, share="a", order="fixed"), theirs)


@pytest.mark.lengthy
def test_large_samples_of_every_layout():
    def sample(index):
        draw = torch.Generator().manual_seed(index)
        values = torch.randn(521, 523, generator=draw)
        waves = torch.complex(values, -values)
        tensors = [values, values.T, values.bfloat16(), values > 0, waves, waves.conj()]
        return [*tensors, values.numpy(), values.numpy().T, (values > 0).numpy()]

    samples = list(map(sample, range(18)))
    with DataLoader(samples, 9, num_workers=1) as loader:
        assert_same(list(loader), list(data.DataLoader(samples, 9)))


@pytest.mark.parametrize("keys", [[3, 1, 1, 0], [2, -1], [np.int64(1)]])
@pytest.mark.parametrize("tensor", [torch.arange(24.0).view(4, 3, 2), torch.eye(4).bool().T])
def test_a_tensor_dataset_gives_copies_of_its_rows(tensor, keys):
    dataset = data.TensorDataset(tensor, torch.arange(4))
    expected = list(data.DataLoader(dataset, 3, sampler=keys))
    for _ in range(2):
        batches = list(DataLoader(dataset, 3, sampler=keys))
        assert_same(batches, expected)
        batches[0][0].zero_()
    [(_, labels)] = DataLoader(dataset, 4, output="numpy")
    assert_same(labels, np.arange(4))
    with pytest.raises(IndexError, match=r"dataset\[4\]"):
        list(DataLoader(dataset, 3, sampler=[0, 4]))


def test_it_is_a_torch_loader_and_an_iterator_that_is_never_read_is_no_pass():
    loader = DataLoader(Samples(), 64, shuffle=True, num_workers=1, share="a")
    assert isinstance(loader, data.DataLoader)
    assert len(iter(loader)) == len(loader) == 4
    assert (loader.state_dict()["epoch"], loader.state_dict()["progress"]) == (0, None)


def test_worker_info_and_init():
    class Who(Samples):
        def __getitem__(self, index):
            info, ours = data.get_worker_info(), potluck.get_worker_info()
            assert (info.id, info.seed, info.dataset) == (ours.id, ours.seed, self)
            return info.id, info.num_workers, info.seed, self.initialised, torch.get_num_threads()

    def initialise(number):
        assert torch.initial_seed() == data.get_worker_info().seed
        data.get_worker_info().dataset.initialised = number

    def workers_seen(cls):
        torch.manual_seed(0)
        loader = cls(Who(delay=0), None, num_workers=2, worker_init_fn=initialise)
        return set(map(tuple, loader))

    assert workers_seen(DataLoader) <= workers_seen(data.DataLoader)


@pytest.mark.parametrize("persistent", [False, True])
def test_only_persistent_workers_miss_changes(persistent):
    loader = DataLoader(Samples(8), 8, num_workers=1, persistent_workers=persistent)
    list(loader)
    loader.dataset.width = 3
    assert next(iter(loader))[2].shape[1] == (16 if persistent else 3)


def test_a_shared_loader_sees_changes_to_its_collate_fn():
    class Mixup:
        enabled = True

        def __call__(self, samples):
            return self.enabled

    loader = DataLoader(Samples(8), 8, True, num_workers=1, collate_fn=Mixup(), share="a")
    assert list(loader) == [True]
    loader.collate_fn.enabled = False
    assert list(loader) == [False]


def test_a_collate_fn_runs_in_the_trainers_own_workers(start):
    start(num_workers=2).read()
    loader = DataLoader(
        Samples(), 8, True, num_workers=1, collate_fn=lambda _: os.getppid(), share="test"
    )
    assert set(loader) == {os.getpid()}


def test_getitems_may_return_a_whole_batch():
    class Columns(Samples):
        def __getitems__(self, indices):
            return {"indices": indices}

    options = {"batch_size": 3, "num_workers": 1, "collate_fn": lambda batch: batch}
    expected = [{"indices": [0, 1, 2]}, {"indices": [3]}]
    assert list(DataLoader(Columns(4), **options)) == expected
    with pytest.warns(UserWarning, match="__getitems__"):
        assert list(DataLoader(Columns(4), share="a", **options)) == expected


@pytest.mark.parametrize("share", [None, "a"])
def test_keys_need_not_be_integers_nor_samplers_finite(share):
    import itertools

    loader = DataLoader(
        {"a": 1, (2, 3): 2}, sampler=itertools.cycle(["a", (2, 3)]), num_workers=1, share=share
    )
    assert [int(batch) for batch in itertools.islice(loader, 5)] == [1, 2, 1, 2, 1]


def test_in_order_false_does_not_wait_for_a_slow_batch(tmp_path):
    class Gated(Samples):
        def __getitem__(self, index):
            while index == 0 and not (tmp_path / "open").exists():
                os.sched_yield()
            return index

    batches = iter(DataLoader(Gated(6), num_workers=2, in_order=False))
    first = int(next(batches))
    (tmp_path / "open").touch()
    assert first != 0
    assert sorted([first, *map(int, batches)]) == list(range(6))


@pytest.mark.lengthy
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods(method):
    options = {"num_workers": 1, "multiprocessing_context": method, "collate_fn": stack}
    with DataLoader(Samples(), 8, shuffle=True, share="a", **options) as loader:
        assert_exact([one_pass(loader), one_pass(loader)], 200)


def test_batches_are_never_overwritten():
    loader = DataLoader(Samples(width=4096), 8, num_workers=1, persistent_workers=True)
    views = [(batch[0][0], batch[1][0], batch[2][0, :5]) for _ in range(3) for batch in loader]
    assert len(one_pass(views)) == 75


@pytest.mark.parametrize("options", [{}, {"share": "a"}, {"collate_fn": data.default_collate}])
def test_rows_are_copied_straight_into_torchs_pinned_buffers(monkeypatch, options):
    """Plain memory stands in for pinned. tests/gpu/check_pinned_memory.py uses the real thing."""
    allocate, pinned = torch.empty, {}

    def empty(*shape, pin_memory=False, **rest):
        tensor = allocate(*shape, **rest)
        if pin_memory:
            pinned[tensor.data_ptr()] = tensor.untyped_storage()
        return tensor

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(getattr(torch, "accelerator", torch.cuda), "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor)
    batches = list(DataLoader(Samples(), 8, num_workers=1, pin_memory=True, **options))
    assert_exact([one_pass(batches)], 200)
    # The same storage, not just the same address: that is how torch tracks asynchronous copies.
    for tensor in (tensor for batch in batches[4:] for tensor in batch):
        assert tensor.untyped_storage()._cdata == pinned.pop(tensor.data_ptr())._cdata


def test_pin_memory_without_an_accelerator_warns_as_torch_does(monkeypatch):
    monkeypatch.setattr(getattr(torch, "accelerator", torch.cuda), "is_available", lambda: False)
    with pytest.warns(UserWarning, match="no accelerator"):
        assert_exact([one_pass(DataLoader(Samples(), 8, pin_memory=True, num_workers=1))], 200)


@pytest.mark.parametrize("workers", [0, 1])
def test_numpy_output(workers):
    dataset = [{"t": torch.ones(2), "i": 1, "f": 0.5, "s": "a", "p": (np.int8(1), True)}] * 2
    (batch,) = DataLoader(dataset, 2, num_workers=workers, output="numpy")
    pair = [np.ones(2, np.int8), np.ones(2, bool)]
    tensors = np.ones((2, 2), np.float32)
    assert_same(
        batch,
        {"t": tensors, "i": np.ones(2, int), "f": np.full(2, 0.5), "s": ["a", "a"], "p": pair},
    )


@pytest.mark.lengthy
def test_no_framework_is_imported_or_needed():
    script = """if True:
        import sys, potluck
        assert not {"torch", "jax", "tensorflow", "ray"} & set(sys.modules)
        sys.modules["torch"] = None
        (batch,) = potluck.DataLoader([(1, 0.5)] * 2, 2, num_workers=1, output="jax", share="a")
        import jax
        assert isinstance(batch[0], jax.Array) and batch[1].tolist() == [0.5, 0.5]
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_shared_shuffle_makes_the_draws_that_torch_makes():
    after = []
    for kind, options in [(data.DataLoader, {}), (DataLoader, {"share": "draws"})]:
        torch.manual_seed(0)
        sampler = data.RandomSampler(range(100), num_samples=30)
        loader = kind(range(100), 10, sampler=sampler, num_workers=1, **options)
        passes = [set(torch.cat(list(loader)).tolist()) for _ in range(2)]
        after.append((passes, torch.rand(1).item()))
    assert after[0] == after[1]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_loop_of_tiny_batches_keeps_torchs_order(workers):
    orders = []
    for kind, count in [(data.DataLoader, 0), (DataLoader, workers)]:
        loader = kind(
            range(6000), 2, sampler=data.DistributedSampler(range(6000), 1, 0), num_workers=count
        )
        orders.append(torch.cat(list(loader)).tolist())
    assert orders[0] == orders[1]


@pytest.mark.parametrize(
    ("step", "size", "factor", "most"),
    [(1e-4, 100, 2, 131), (1e-4, 100_000, 2, 23), (0.01, 100, 2, 3), (1e-4, 100, 1, 2)],
)
def test_only_a_fast_loop_of_small_batches_prefetches_more(monkeypatch, step, size, factor, most):
    clock = types.SimpleNamespace(now=0)
    monkeypatch.setattr(prefetch, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    loader = DataLoader(range(4), num_workers=1, prefetch_factor=factor)
    depth = prefetch.Prefetch(loader._plan().workers, may_deepen=lambda: True)
    for _ in range(200):
        clock.now += step
        depth.note([Piece(b"", 1, [np.empty(size, np.uint8)], [None])])
    assert depth.room(0) == most and depth.room(most) == 0
