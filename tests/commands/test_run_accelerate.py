"""`potluck run --order any` under Accelerate, whose samplers are its own."""

import itertools
import os

import pytest
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import BatchSamplerShard, SeedableRandomSampler
from as_run import under_run
from torch.utils import data

from forked import in_step, noted, one_after_another
from jobs.common import Numbers, loss_of, pairs
from jobs.launch import LOCAL_ONLY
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


def join_ranks(folder, number, ranks):
    """Makes this process a rank, and returns the number of its job."""
    job, rank = divmod(number, ranks)
    if ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ.update(LOCAL_ONLY, MASTER_ADDR="127.0.0.1")
        store = f"file://{folder}/store-{job}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    return job


@pytest.mark.parametrize("is_seedable", [True, False])
def test_jobs_with_other_seeds_share_and_have_exact_epochs(tmp_path, is_seedable):
    ranks = 2

    def job(number, meet):
        job = join_ranks(tmp_path, number, ranks)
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


class Noting(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        self.epochs.setdefault(int(self.state.epoch), []).extend(pairs(inputs))
        if self.state.global_step == 0:
            self.meet()
        return loss_of(model, inputs)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_hugging_face_trainer(tmp_path, ranks):
    rows = 256

    def job(number, meet):
        job = join_ranks(tmp_path, number, ranks)
        arguments = transformers.TrainingArguments(
            tmp_path / str(job),
            seed=job,
            num_train_epochs=2,
            per_device_train_batch_size=16 << job,
            dataloader_num_workers=1,
            remove_unused_columns=False,
            save_strategy="no",
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        collate = data.default_collate
        trainer = Noting(torch.nn.Linear(1, 1), arguments, collate, Numbers(rows))
        trainer.epochs, trainer.meet = {}, meet
        trainer.train()
        meet()
        return trainer.epochs

    reports = under_run(job, 2 * ranks, share="s", order="any")
    copies = []
    for of_job in reports[:ranks], reports[ranks:]:
        epochs = [[pair for report in of_job for pair in report[epoch]] for epoch in range(2)]
        for epoch in epochs:
            assert sorted(index for index, _ in epoch) == list(range(rows))
        copies.append({*epochs[0], *epochs[1]})
    assert len(copies[0]) == len(copies[1]) == 2 * rows and len(copies[0] & copies[1]) > rows / 2


def test_jobs_with_other_seeds_are_advised_the_option_that_makes_them_share():
    def job(number, meet):
        _, loader = prepared(number)
        with noted() as warnings:
            copies = {pair for _ in range(3) for it in in_step(loader, meet) for pair in pairs(it)}
        return copies, warnings

    (first, told), (second, also_told) = under_run(job, 2, share="s")
    assert len(first & second) < ROWS // 4
    assert told + also_told and all("--order any" in text for text in told + also_told)
    (first, told), (second, also_told) = under_run(job, 2, share="s", order="any")
    assert len(first & second) > ROWS and not told + also_told
