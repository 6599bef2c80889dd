"""`state_dict` and `load_state_dict`."""

import io
import json
import random
from pathlib import Path

import pytest
import torch
from torch.utils import data

from potluck import DataLoader
from samples import Samples, assert_exact, indices_of, one_pass, rows_of

FIXTURES = Path(__file__).parents[1] / "fixtures"


def take(batches, count):
    return [row for _ in range(count) for row in rows_of(next(batches))]


def through_a_checkpoint(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.lengthy
@pytest.mark.parametrize("options", [{}, {"seed": 5}, {"share": None}, {"shuffle": False}])
def test_after_a_kill_the_rest_of_the_pass_follows(start, options):
    killed = start(**options)
    killed.finish()
    killed.read(7)
    state, (first, begun) = killed.state_dict(), killed.passes()
    uninterrupted = killed.finish(3)
    killed.kill()

    resumed = start(num_workers=2, **options)
    resumed.load_state_dict(json.loads(json.dumps(state)))
    assert state["epoch"] == 1
    rest, following = resumed.new_pass(), resumed.new_pass()
    assert_exact([first, begun + rest, following], 200)
    if options:
        assert begun + rest == uninterrupted[1]
    if "seed" in options:
        assert following == uninterrupted[2]


class OwnShuffle:
    def __iter__(self):
        return iter(random.sample(range(200), 200))


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "make",
    [
        lambda: {"shuffle": True},
        lambda: {
            "shuffle": True,
            "generator": torch.Generator().manual_seed(random.getrandbits(9)),
        },
        lambda: {"sampler": data.WeightedRandomSampler([1.0] * 200, 200)},
        lambda: {"sampler": OwnShuffle()},
        lambda: {"shuffle": True, "in_order": False},
    ],
)
def test_unseeded_samplers_resume_byte_for_byte_again_and_again(make):
    loader = DataLoader(Samples(), 8, num_workers=2, **make())
    batches = iter(loader)
    take(batches, 3)
    state, expected, rows = loader.state_dict(), one_pass(batches), []
    for count in (5, 17):
        loader = DataLoader(Samples(), 8, num_workers=1, **make())
        loader.load_state_dict(through_a_checkpoint(state))
        assert loader.state_dict()["progress"] == state["progress"]
        rows += take(iter(loader), count)
        state = loader.state_dict()
    assert rows == expected if loader.in_order else sorted(rows) == sorted(expected)
    assert (state["epoch"], state["progress"]) == (1, None)


@pytest.mark.lengthy
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("options", [{}, {"share": "a"}, {"share": "a", "order": "fixed"}], ids=str)
def test_a_state_between_passes_resumes_into_the_next(persistent, options):
    def make(seed):
        generator = torch.Generator().manual_seed(seed)
        more = {"generator": generator, "persistent_workers": persistent, "num_workers": 1}
        return DataLoader(Samples(40), 8, True, **more, **options)

    with make(1) as unbroken:
        states, passes = [], []
        for _ in range(3):
            states.append(through_a_checkpoint(unbroken.state_dict()))
            passes.append(one_pass(unbroken))
    for epoch, state in enumerate(states):
        with make(2) as resumed:
            resumed.load_state_dict(state)
            assert [one_pass(resumed) for _ in range(epoch, 3)] == passes[epoch:]


@pytest.mark.parametrize("batches", [3, 20])
def test_each_rank_restores_its_own_generator(batches):
    def make():
        loaders = ranks(2)
        for rank, loader in enumerate(loaders):
            loader.generator = torch.Generator().manual_seed(random.getrandbits(30) + rank)
        return loaders

    before, after = make(), make()
    for loader in before:
        take(iter(loader), batches)
    for old, new in zip(before, after, strict=True):
        new.load_state_dict([loader.state_dict() for loader in before])
        assert torch.equal(new.generator.get_state(), old.generator.get_state())


def ranks(world_size, **options):
    def loader(rank):
        sampler = data.DistributedSampler(Samples(), world_size, rank)
        return DataLoader(Samples(), 5, sampler=sampler, num_workers=1, **options)

    return [loader(rank) for rank in range(world_size)]


@pytest.mark.lengthy
@pytest.mark.parametrize("options", [{"share": "a"}, {}, {"seed": 1}])
def test_the_world_size_may_change_twice(options):
    rows, states = [], None
    for world_size, count in ((2, 4), (4, 2), (3, 8)):
        loaders = ranks(world_size, **options)
        for loader in loaders:
            if states:
                loader.load_state_dict(states)
            loader.set_epoch(3)
            rows += take(iter(loader), count)
        states = through_a_checkpoint([loader.state_dict() for loader in loaders])
    assert_exact([rows], 200)
    assert [state["epoch"] for state in states] == [4] * 3


def test_ranks_stay_level_when_the_rest_does_not_divide():
    before = ranks(2, share="a")
    rows = [row for loader in before for row in take(iter(loader), 4)]
    rests = []
    for loader in ranks(3, share="a"):
        loader.load_state_dict([other.state_dict() for other in before])
        rests.append(indices_of(one_pass(loader)))
    assert [len(rest) for rest in rests] == [54] * 3
    assert set().union(*rests) == set(range(200)) - set(indices_of(rows))


def test_a_state_is_small():
    loader = DataLoader(range(1_000_000), 1000, shuffle=True, order="any")
    batches = iter(loader)
    for _ in range(500):
        next(batches)
    assert len(json.dumps(loader.state_dict())) < 170_000


def test_wrong_states_are_refused():
    def mid_pass(loader):
        next(iter(loader))
        return loader.state_dict()

    def refused(state, loader, why):
        with pytest.raises(ValueError, match=why):
            loader.load_state_dict(state)
            next(iter(loader))

    loader = DataLoader(Samples(), 8, shuffle=True)
    state = mid_pass(loader)
    refused(state, DataLoader(Samples(201), 8, shuffle=True), "another dataset: its length")
    refused(state, DataLoader(Samples(width=3), 8, shuffle=True), "another dataset: its contents")
    refused(state, DataLoader(range(200), 8, shuffle=True), "another dataset: its class")
    refused(state, DataLoader(Samples(), 8, shuffle=True, order="any"), "order='fixed'")
    refused(state, DataLoader(Samples(), 9, shuffle=True), "does not repeat")
    refused({**state, "epoch": 1}, loader, "damaged")
    refused({key: state[key] for key in list(state)[:3]}, loader, "damaged")
    refused({**state, "format": 99}, loader, "format 99")
    for junk in (None, {}, [], "state", [state, 1]):
        refused(junk, loader, "not the state of a Potluck loader")
    first, second = ranks(2, share="a")
    refused(mid_pass(first), second, "rank 0 of 2, and this is rank 1")

    tensors = [DataLoader(data.TensorDataset(torch.arange(9) + shift)) for shift in range(2)]
    refused(mid_pass(tensors[0]), tensors[1], "another dataset")
    DataLoader(Samples(width=3), 8, shuffle=True, fingerprint="same").load_state_dict(state)


class SampleStream(data.IterableDataset):
    def __iter__(self):
        worker, samples = data.get_worker_info(), Samples()
        return (samples[index] for index in range(worker.id, len(samples), worker.num_workers))


def loader_of(stored):
    dataset = data.Subset(Samples(), stored["subset"]) if "subset" in stored else Samples()
    options = {"num_workers": 1, **stored["options"]}
    if stored.get("is_stream"):
        return DataLoader(SampleStream(), 8, **options)
    if "shard" in stored:
        sampler = data.DistributedSampler(dataset, *stored["shard"])
        return DataLoader(dataset, 8, sampler=sampler, **options)
    return DataLoader(dataset, 8, shuffle=True, **options)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("state-*.json")), ids=lambda path: path.stem)
def test_stored_states_still_open(path):
    stored = json.loads(path.read_text())
    loader = loader_of(stored)
    loader.load_state_dict(stored["state"])
    rest = one_pass(loader)
    if stored["state"]["order"] == "any":
        assert sorted(indices_of(rest)) == sorted(indices_of(stored["rest"]))
    else:
        assert list(map(list, rest)) == stored["rest"]
