"""`potluck run --order any` under Accelerate, whose samplers are its own."""

import itertools
import os

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import BatchSamplerShard, SeedableRandomSampler
from as_run import under_run
from torch.utils import data

from forked import noted, one_after_another
from jobs.common import Numbers, pairs
from potluck._frameworks.accelerate_samplers import RankShuffle

pytestmark = pytest.mark.slow

ROWS = 203


def test_a_rank_keeps_the_samples_and_batch_sizes_that_accelerate_gives_it():
    flags = [(False, True)] * 3
    for rows, ranks, split, even, drop in itertools.product(range(1, 40), (1, 2, 3), *flags):
        sampler = SeedableRandomSampler(range(rows), data_seed=rows)
        real = []
        for rank in range(ranks):
            shard = BatchSamplerShard(data.BatchSampler(sampler, 6, drop), ranks, rank, split, even)
            sampler.set_epoch(0)
            stock = list(shard)
            if (shuffle := RankShuffle.of(shard)) is None:
                assert sum(map(len, stock)) > rows
                break
            sampler.set_epoch(0)
            ours = list(data.BatchSampler(shuffle, shuffle.batch_size, drop_last=False))
            assert list(map(len, ours)) == list(map(len, stock))
            indices, kept = [*itertools.chain(*ours)], len(shuffle) - shuffle.padding
            assert len(set(indices)) == len(indices) == len(shuffle)
            assert indices[:kept] == [*itertools.chain(*stock)][:kept]
            real += indices[:kept]
        else:
            assert len(set(real)) == len(real) and (drop or len(real) == rows)


def prepared(seed, batch_size=8, is_seedable=True, **options):
    torch.manual_seed(seed)
    config = DataLoaderConfiguration(use_seedable_sampler=is_seedable)
    accelerator = Accelerator(cpu=True, dataloader_config=config)
    loader = data.DataLoader(Numbers(ROWS), batch_size, True, num_workers=1, **options)
    return accelerator, accelerator.prepare(loader)


@pytest.mark.parametrize(("ranks", "is_seedable"), [(1, True), (2, True), (2, False)])
def test_jobs_with_other_seeds_share_and_have_exact_epochs(tmp_path, ranks, is_seedable):
    def job(number, meet):
        job, rank = divmod(number, ranks)
        if ranks > 1:
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
            local = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
            os.environ.update({name: str(value) for name, value in (place | local).items()})
            store = f"file://{tmp_path}/store-{job}"
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
        accelerator, loader = prepared(job, 8 << job, is_seedable, persistent_workers=bool(job))
        assert accelerator.num_processes == ranks
        epochs = [[], []]
        for epoch in epochs:
            for _ in one_after_another(job, meet):
                for batch in loader:
                    epoch += pairs(accelerator.gather_for_metrics(batch))
        return epochs

    first, second = under_run(job, 2 * ranks, share="s", order="any")[::ranks]
    for epoch in *first, *second:
        assert sorted(index for index, _ in epoch) == list(range(ROWS))
    for earlier, later in first, second:
        assert set(earlier).isdisjoint(later)
    assert len({*first[0], *first[1]} & {*second[0], *second[1]}) > 1.6 * ROWS


@pytest.mark.parametrize("is_seedable", [True, False])
@pytest.mark.parametrize("order", ["any", ""])
def test_skipping_batches_warns_where_the_order_was_free(is_seedable, order):
    def job(*_):
        whole = [index for batch in prepared(0, 8, is_seedable)[1] for index, _ in pairs(batch)]
        with noted(UserWarning) as warnings:
            rest = skip_first_batches(prepared(0, 8, is_seedable)[1], 3)
            assert [index for batch in rest for index, _ in pairs(batch)] == whole[24:]
        return [text for text in warnings if "skipping 3 batches" in text and "miss" in text]

    [warnings] = under_run(job, share="s", order=order)
    assert len(warnings) == bool(order)
