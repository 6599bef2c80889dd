"""Jobs share across the entries of a config that nobody reads, and never across any other."""

import argparse
import json
import multiprocessing

import pytest
import torch
import yaml
from omegaconf import OmegaConf

import potluck
from forked import in_step, noted, one_after_another, together

LENGTH, RARE = 200, 170
CONFIGS = {
    "Namespace": argparse.Namespace,
    "dict": dict,
    "OmegaConf": lambda **entries: OmegaConf.create(entries),
}


def entry(config, name):
    return config[name] if isinstance(config, dict) else getattr(config, name)


class Rarely:
    """One sample, which neither the probe nor the admission is likely to make, reads `hidden`."""

    def __init__(self, config):
        self.config = config

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return entry(self.config, "neddih"[::-1] if index == RARE else "size")


def values(batches):
    return [value for batch in batches for value in batch.tolist()]


@pytest.mark.lengthy
@pytest.mark.parametrize("make", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_an_entry_that_one_sample_reads_by_a_computed_name_keeps_jobs_apart(make, shuffle):
    def job(number, meet):
        dataset = Rarely(make(size=0, hidden=1 + number))
        with noted(), potluck.DataLoader(dataset, 10, shuffle, num_workers=1, share="a") as loader:
            return [sorted(values(in_step(loader, meet))) for _ in range(2)]

    for number, passes in enumerate(together(job)):
        assert passes == [[0] * (LENGTH - 1) + [1 + number]] * 2


def test_jobs_that_have_seen_the_same_read_share_again():
    def job(_, meet):
        dataset = Rarely(argparse.Namespace(size=0, hidden=1))
        with noted(), potluck.DataLoader(dataset, 10, True, num_workers=1, share="a") as loader:
            in_step(loader, meet)
            before = loader.stats().hits
            assert sum(values(in_step(loader, meet))) == 1
            return loader.stats().hits - before

    assert sum(together(job)) > 0


@pytest.mark.lengthy
class Remembering(Rarely):
    kept = None

    def __getitem__(self, index):
        if index == RARE and self.kept is None:
            self.kept = entry(self.config, "neddih"[::-1])
        return self.kept if index == RARE else self.config.size


def test_a_worker_that_remembers_such_an_entry_gives_it_to_no_other_job():
    def job(number, meet):
        dataset = Remembering(argparse.Namespace(size=0, hidden=1 + number))
        options = {"num_workers": 1, "persistent_workers": True, "share": "a"}
        with noted(), potluck.DataLoader(dataset, 10, **options) as loader:
            batches = iter(loader)
            first = next(batches)
            meet()
            for _ in one_after_another(number, meet, 3):
                total = sum(values([first, *batches]))
            return total

    assert together(job, 3) == [1, 2, 3]


@pytest.mark.lengthy
def test_a_spawned_worker_watches_its_configs_too(caplog):
    dataset, context = Rarely({"size": 0, "hidden": 1}), multiprocessing.get_context("spawn")
    options = {"num_workers": 1, "share": "a", "multiprocessing_context": context}
    with potluck.DataLoader(dataset, 10, **options) as loader:
        assert sum(values(loader)) == 1
    assert "did not count (config.*)" in caplog.text


def in_yaml(config):
    return yaml.safe_dump(config)


class Using(Rarely):
    def __init__(self, config, use):
        self.config, self.use = config, use

    def __getitem__(self, index):
        return self.use(self.config) if index == RARE else self.config["size"]


USES = {"returned": lambda it: it, "as JSON": json.dumps, "refused as a subclass": in_yaml}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_dict_that_is_handed_on_gives_torchs_samples(use):
    def job(number, meet):
        dataset = Using({"size": 0, "rate": number}, use)
        expected = list(torch.utils.data.DataLoader(dataset, None))
        with noted(), potluck.DataLoader(dataset, None, num_workers=1, share="a") as loader:
            return in_step(loader, meet) == expected

    assert together(job) == [True, True]


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_the_cache_counts_a_dict_that_is_handed_on(use):
    for rate, hits in [(1, 1), (2, 2), (1, 3)]:
        dataset = Using({"size": 0, "rate": rate}, use)
        cached = potluck.cache(dataset, version="1")
        assert [cached[RARE] for _ in range(3)] == [dataset[RARE]] * 3
        assert cached.stats().hits >= hits


@pytest.mark.parametrize("make", CONFIGS.values(), ids=CONFIGS)
def test_the_cache_counts_an_entry_once_any_job_has_read_it(make):
    def trial(hidden):
        cached = potluck.cache(Rarely(make(size=0, hidden=hidden)), version="1")
        return cached[RARE], cached[RARE], cached.stats().hits

    assert [trial(hidden)[:2] for hidden in (1, 2, 1)] == [(1, 1), (2, 2), (1, 1)]
    assert trial(2) == (2, 2, 2)


@pytest.mark.parametrize("way", ["held", "passed"])
def test_a_cached_call_that_hits_tells_its_caller_what_it_depends_on(way):
    by_argument = potluck.cache(lambda config: entry(config, "neddih"[::-1]), version="1")

    class Outer:
        def __init__(self, hidden):
            self.config = argparse.Namespace(size=0, hidden=hidden)
            self.inner = potluck.cache(Rarely(self.config), version="1")

        def __getitem__(self, _):
            return self.inner[RARE] if way == "held" else by_argument(self.config)

    for hidden in (1, 2):
        dataset = Outer(hidden)
        assert [dataset[0], dataset[0], potluck.cache(dataset, version="1")[0]] == [hidden] * 3
