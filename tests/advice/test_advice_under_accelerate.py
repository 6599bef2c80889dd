"""What Accelerate's adapter refuses in a job of two ranks works once the advice is followed."""

import itertools
import os
import random

import accelerate
import pytest
import torch
from advice_tools import Told, loader
from torch.utils import data

from forked import together
from potluck import DataLoader

pytestmark = pytest.mark.slow


class Endless(data.IterableDataset):
    def __iter__(self):
        return iter(random.random, None)


@pytest.fixture
def in_two_ranks(tmp_path):
    def run(rank_job):
        def job(rank, meet):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
            os.environ.update(place, GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
            store = f"file://{tmp_path}/store"
            torch.distributed.init_process_group("gloo", store, world_size=2, rank=rank)
            # Accelerate calls this in a job of several CPU processes, and torch 2.1 lacks it.
            vars(torch.cpu).setdefault("set_device", lambda device: None)
            with Told():
                result = rank_job(accelerate.Accelerator(cpu=True), rank)
            meet()
            return result

        return together(job)

    return run


def test_a_sampler_that_cannot_be_sharded_in_any_order(in_two_ranks):
    def job(accelerator, rank):
        def prepared(order):
            sampler = data.SubsetRandomSampler(range(32), torch.Generator().manual_seed(0))
            return accelerator.prepare(loader(range(200), sampler=sampler, order=order))

        with pytest.raises(ValueError, match="Pass order='fixed'"):
            prepared("any")
        return torch.cat(list(prepared("fixed"))).tolist()

    assert sorted(itertools.chain(*in_two_ranks(job))) == list(range(32))


def test_single_samples(in_two_ranks):
    def job(accelerator, rank):
        with pytest.raises(ValueError, match="Pass a DistributedSampler"):
            accelerator.prepare(DataLoader(range(32), None))
        sampler = data.DistributedSampler(range(32))
        return list(accelerator.prepare(DataLoader(range(32), None, sampler=sampler)))

    assert sorted(itertools.chain(*in_two_ranks(job))) == list(range(32))


def test_an_endless_stream(in_two_ranks):
    def job(accelerator, rank):
        with pytest.raises(ValueError, match="give each rank a share name of its own"):
            accelerator.prepare(loader(Endless(), shuffle=False, order="latest"))
        own = loader(Endless(), shuffle=False, order="latest", share=f"rank {rank}")
        return torch.cat(list(itertools.islice(own, 4))).tolist()

    assert len(set(itertools.chain(*in_two_ranks(job)))) == 64
