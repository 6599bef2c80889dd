"""Which order is free under `share=`, and which ranks and loaders get the same draws."""

import functools
import os
import random

import pytest
import torch
from torch.utils import data

from forked import in_step, together
from harness import feeds
from potluck import DataLoader
from samples import Samples, assert_exact, one_pass, rows_of


def seeded():
    return torch.Generator().manual_seed(7)


CHOSEN = {
    "generator": lambda: {"shuffle": True, "generator": seeded()},
    "sampler's generator": lambda: {"sampler": data.RandomSampler(Samples(), generator=seeded())},
    "distributed": lambda: {"sampler": data.DistributedSampler(Samples(), 1, 0)},
}


def shared(dataset=None, **options):
    return DataLoader(dataset or Samples(), 8, **{"num_workers": 1, "share": "a", **options})


@pytest.mark.parametrize("options", CHOSEN.values(), ids=CHOSEN)
def test_a_chosen_order_is_kept_and_the_log_says_how_to_give_it_up(options, caplog):
    with shared(**options()) as loader:
        one_pass(loader), one_pass(loader)
        assert [feed["order"] for feed in feeds()] == ["fixed"]
    [line] = [line for line in caplog.messages if "keeps its sampler's order" in line]
    assert 'with order="any" it would share with jobs of any seed' in line

    with shared(shuffle=True) as neighbour, shared(**options(), order="any") as loader:
        one_pass(neighbour), one_pass(loader)
        assert max(len(feed["trainers"]) for feed in feeds()) == 2


def test_a_shuffle_is_free_after_manual_seed():
    torch.manual_seed(0)
    with shared(shuffle=True) as loader:
        one_pass(loader)
        assert [feed["order"] for feed in feeds()] == ["any"]


@pytest.mark.lengthy
@pytest.mark.parametrize("options", CHOSEN.values(), ids=CHOSEN)
def test_a_pass_stored_under_any_is_finished_by_a_loader_whose_default_is_fixed(options):
    loader, rows = shared(**options(), order="any"), []
    for _ in range(2):
        batches = iter(loader)
        rows += [row for _ in range(5) for row in rows_of(next(batches))]
        state, loader = loader.state_dict(), shared(**options())
        assert state["order"] == "any"
        loader.load_state_dict(state)
        assert loader.state_dict()["order"] == "any"
    assert_exact([rows + one_pass(loader), one_pass(loader)], 200)
    assert loader.state_dict()["order"] == "fixed"
    with pytest.raises(ValueError, match="order='any'"):
        shared(**options(), order="fixed").load_state_dict(state)


def test_zipped_loaders_that_are_seeded_alike_get_the_same_draws_in_company():
    """Images and their masks must be cropped alike."""

    def job(number, meet):
        loaders = [shared(Samples(width=it), **CHOSEN["generator"]()) for it in (4, 5)]
        # Each job is the first in one of the two feeds, so each feed would have another seed.
        one_pass(shared(Samples(width=4 + number), order="fixed"))
        meet()
        return [in_step(map(rows_of, loader), meet) for loader in loaders[:: 1 - 2 * number]]

    for images, masks in together(job):
        assert images == masks


def seed_by_rank(worker):
    random.seed(100 * int(os.environ["RANK"]) + worker)


class Repeating:
    """As timm's RepeatAugSampler does, this gives an index to several ranks."""

    def __init__(self, rank):
        self.rank, self.num_replicas = rank, 2

    def __iter__(self):
        return iter(range(200))


@pytest.mark.lengthy
@pytest.mark.parametrize("has_group", [False, True], ids=["variables", "group"])
@pytest.mark.parametrize(
    ("options", "are_alike"),
    [
        (lambda rank: {"shuffle": True, "worker_init_fn": seed_by_rank}, False),
        (lambda rank: {"worker_init_fn": seed_by_rank}, False),
        (lambda rank: {"generator": torch.Generator().manual_seed(rank)}, False),
        (lambda rank: {"sampler": Repeating(rank), "seed": 1}, False),
        (
            lambda rank: {
                "worker_init_fn": seed_by_rank,
                "num_workers": 2,
                "in_order": False,
                "share": None,
            },
            False,
        ),
        (lambda rank: {}, True),
    ],
)
def test_two_ranks_get_one_copy_only_if_torch_gives_them_the_same_draws(
    tmp_path, has_group, options, are_alike
):
    def process(number, meet):
        job, rank = divmod(number, 2)
        os.environ.update(RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        if has_group:
            join = functools.partial(torch.distributed.init_process_group, rank=rank, world_size=2)
            join("gloo", (tmp_path / str(job)).as_uri())
        else:
            os.environ.update(WORLD_SIZE="2", MASTER_ADDR="localhost", MASTER_PORT=str(job))
        torch.manual_seed(0)
        with shared(**options(rank)) as loader:
            return {row for batch in in_step(loader, meet) for row in rows_of(batch)}

    rows = together(process, 4)
    for first, second in (rows[:2], rows[2:]):
        assert first == second if are_alike else first.isdisjoint(second)
    assert rows[0] & (rows[2] | rows[3])
