"""Real jobs whose configs or data modules differ share, unless a sample reads the difference."""

import ml_collections
import pytest
import torch

import potluck
from forked import in_step, noted, together

LENGTH, RARE = 200, 170


def as_class(**entries):
    return type("CFG", (), entries)


class Settings:
    def __init__(self, **entries):
        vars(self).update(entries)


CONFIGS = {
    "class": as_class,
    "instance of a class with the values": lambda **entries: as_class(**entries)(),
    "object": Settings,
    "ConfigDict": lambda **entries: ml_collections.ConfigDict(entries),
}
configs = pytest.mark.parametrize("make", CONFIGS.values(), ids=CONFIGS)


class Rows:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return self.transform(index)


class Reading(Rows):
    """The sample at `rare`, which the probe is unlikely to make, reads by a computed name."""

    def __init__(self, cfg, rare=None):
        self.cfg, self.rare = cfg, rare

    def __getitem__(self, index):
        return getattr(self.cfg, "etar"[::-1]) if index == self.rare else self.cfg.size


def total_and_hits(dataset, meet):
    with noted(), potluck.DataLoader(dataset, 10, num_workers=1, share="a") as loader:
        return int(torch.cat(in_step(loader, meet)).sum()), loader.stats().hits


@pytest.mark.lengthy
@configs
def test_jobs_share_across_an_entry_until_it_is_read(make):
    def job(number, meet):
        cfg = make(size=0, rate=1 + number)
        return [total_and_hits(Reading(cfg, rare), meet) for rare in (None, RARE)]

    unread, read = zip(*together(job), strict=True)
    assert [total for total, _ in unread] == [0, 0] and sum(hits for _, hits in unread) > 0
    assert [total for total, _ in read] == [1, 2]


@configs
def test_the_cache_is_hit_across_an_entry_until_it_is_read(make):
    def trial(index, size, rate):
        cached = potluck.cache(Reading(make(size=size, rate=rate), RARE))
        return cached[index], cached.stats().hits

    assert [trial(0, *it) for it in [(5, 1), (5, 2), (6, 2)]] == [(5, 0), (5, 1), (6, 0)]
    assert [trial(RARE, 5, rate) for rate in (1, 2, 2)] == [(1, 0), (2, 0), (2, 1)]


@pytest.mark.parametrize("make", list(CONFIGS.values())[:3], ids=list(CONFIGS)[:3])
def test_the_cache_sees_an_entry_change(make):
    cached = potluck.cache(Reading(cfg := make(size=[1], rate=1)))
    assert cached[0] == [1]
    cfg.size.append(2)
    assert cached[0] == [1, 2]
    cfg.size = 3
    assert cached[0] == 3
    cfg.rate = 2
    assert (cached[0], cached.stats().hits) == (3, 1)


def test_a_cached_method_that_hits_tells_its_caller_what_it_reads_of_its_owner():
    class Module:
        def __init__(self, size):
            self.size = size

        @potluck.cache(version="1")
        def load(self, _):
            return self.size

        def transform(self, index):
            return self.load(index)

    for size in (1, 2):
        dataset = Rows(Module(size).transform)
        assert [dataset[0], dataset[0], potluck.cache(dataset, version="1")[0]] == [size] * 3


@pytest.mark.slow
def test_a_data_modules_method_shares_under_a_trainer():
    import lightning

    class Data(lightning.LightningDataModule):
        def __init__(self, scale, batch_size, lr):
            super().__init__()
            self.save_hyperparameters()
            self.offset, self.rate = 1, lr

        def transform(self, index):
            return self.hparams.scale * index + self.offset

        def setup(self, stage):
            self.train_set, self.val_set = Rows(self.transform), [self.rate]

        def train_dataloader(self):
            size = self.hparams.batch_size
            self.loader = potluck.DataLoader(self.train_set, size, num_workers=1, share="a")
            return self.loader

    class Model(lightning.LightningModule):
        def __init__(self, meet):
            super().__init__()
            self.weight, self.meet, self.total = torch.nn.Parameter(torch.randn(1)), meet, 0

        def training_step(self, batch, number):
            if number in (0, self.trainer.num_training_batches - 1):
                self.meet()
            self.total += int(batch.sum())
            return self.weight * batch.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def job(number, meet):
        data, model = Data([1, 1, 2][number], 10 << number, 0.1 * number), Model(meet)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
        with noted():
            trainer.fit(model, data)
        return model.total, data.loader.stats().hits

    totals, hits = zip(*together(job, 3), strict=True)
    assert totals == tuple(scale * sum(range(LENGTH)) + LENGTH for scale in (1, 1, 2))
    assert hits[0] + hits[1] > 0 and hits[2] == 0
