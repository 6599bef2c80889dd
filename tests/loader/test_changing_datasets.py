"""Under `share=`, a job sees its dataset and its files as it would under torch."""

import collections
import itertools
import os
import random

import numpy as np
import psutil
import pytest
import torch

from compiled_readers import map_in_c
from forked import noted, one_after_another, together
from harness import feeds, hubs, wait_until
from potluck import DataLoader
from samples import Samples, one_pass


def shared(dataset, **options):
    return DataLoader(dataset, 10, **{"num_workers": 1, "share": "a", **options})


def values(batches):
    return [value for batch in batches for value in batch.tolist()]


class Rows:
    def __init__(self, read, length=200):
        self.read, self.length, self.kept = read, length, None

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(self, index)


def test_workers_end_with_their_pass_and_the_loader_stays_admitted():
    loader, before = shared(Samples(), num_workers=2), set(psutil.Process().children())
    one_pass(loader)
    next(iter(loader))
    assert set(psutil.Process().children()) <= before
    [trainer] = feeds()[0]["trainers"]
    assert trainer["is_admitted"] and trainer["delivered"] > 200


@pytest.mark.lengthy
def test_finished_loaders_keep_only_a_few_hubs():
    loaders = [shared(Samples(20, width)) for width in range(1, 8)]
    for loader in loaders:
        one_pass(loader)
    wait_until(lambda: len(hubs()) == 4)
    assert len(one_pass(loaders[0])) == 20


@pytest.mark.parametrize("persistent", [False, True])
def test_an_edit_between_passes_arrives_as_under_torch(persistent):
    def run(make):
        dataset, options = Rows(lambda self, _: self.kept, 20), {"persistent_workers": persistent}
        loader = make(dataset, **options)
        return [set(values(loader)) for dataset.kept in range(3)]

    assert run(shared) == run(
        lambda *it, **options: torch.utils.data.DataLoader(*it, num_workers=1, **options)
    )


def read_each_time(self, index):
    return int((self.folder / f"{index}.txt").read_text())


def read_once(self, index):
    if self.kept is None:
        self.kept = np.load(self.folder / "labels.npy")
    return self.kept[index]


def read_mapped(self, index):
    return self.mapped[index]


def fill_a_cache(self, index):
    self.kept = self.kept or [None] * len(self)
    if self.kept[index] is None:
        self.kept[index] = read_each_time(self, index)
    return self.kept[index]


def read_if_present(self, index):
    return int((self.folder / f"{index}.flag").exists())


def read_by_alias(self, index):
    with open_by_alias(self.folder / f"{index}.txt") as file:
        return int(file.read())


def read_in_compiled_code(self, index):
    return int(map_in_c(self.folder / f"{index}.txt"))


open_by_alias = open
READS = [read_each_time, read_once, read_mapped, fill_a_cache, read_if_present, read_by_alias]
READS += [read_in_compiled_code]


@pytest.mark.lengthy
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("options", [{"shuffle": True}, {"persistent_workers": True}], ids=str)
def test_a_job_gets_no_row_from_a_file_that_changed_before_it_began(tmp_path, read, options):
    # So few labels change that the audit would not notice, and they are read late.
    length, corrected = 1000, [700, 993]
    np.save(tmp_path / "labels.npy", np.zeros(length, int))
    for index in range(length):
        (tmp_path / f"{index}.txt").write_text("0")

    def job(number, meet):
        dataset = Rows(read, length)
        dataset.folder = tmp_path
        if read is read_mapped:
            dataset.mapped = np.load(tmp_path / "labels.npy", mmap_mode="r")
        with shared(dataset, **options) as loader:
            for _ in one_after_another(number, meet):
                if number:
                    with open(tmp_path / "labels.npy", "r+b") as file:
                        np.save(file, np.isin(np.arange(length), corrected).astype(int))
                    for index in corrected:
                        (tmp_path / f"{index}.txt").write_text("1")
                        (tmp_path / f"{index}.flag").touch()
                total = sum(values(loader))
            return total, len(values(loader))

    assert together(job) == [(0, length), (2, length)]


def test_files_that_stay_as_they_are_are_shared_with_a_later_job(tmp_path):
    for index in range(200):
        (tmp_path / f"{index}.txt").write_text("0")

    def job(number, meet):
        dataset = Rows(read_each_time)
        dataset.folder = tmp_path
        with shared(dataset, persistent_workers=not number) as loader:
            for _ in one_after_another(number, meet):
                values(loader)
            return loader.stats().hits

    assert together(job)[1] > 100


def mosaic(self, index):
    self.kept.append(index)
    return index, random.choice(self.kept) if random.random() < 0.3 else index


@pytest.mark.parametrize("options", [{}, {"fingerprint": "v1"}], ids=str)
@pytest.mark.parametrize("buffer", [list, lambda: collections.deque(maxlen=8)])
def test_a_dataset_with_a_history_works_alone_with_torchs_bits(buffer, options):
    def run(make, **options):
        dataset = Rows(mosaic)
        dataset.kept = buffer()
        torch.manual_seed(0)
        loader = make(dataset, 10, True, num_workers=2, **options)
        return [values(batch) for batch in loader]

    with noted() as texts:
        assert run(DataLoader, share="a", **options) == run(torch.utils.data.DataLoader)
    assert len(texts) == 1 and "the samples that its worker has read before" in texts[0]


def test_without_workers_an_edit_to_one_label_shows_in_the_next_batch(caplog):
    dataset = Rows(lambda self, index: self.kept[index])
    dataset.kept = np.zeros(100_000, int)
    batches = iter(shared(dataset, num_workers=0))
    assert values(itertools.islice(batches, 3)) == [0] * 30 and feeds()
    dataset.kept[31] = 1
    assert values(batches) == [0, 1] + [0] * 168
    assert "the script has changed the dataset" in caplog.text


@pytest.mark.parametrize("shuffle", [False, True])
def test_without_workers_a_dataset_that_needs_the_trainers_process_is_read_there(shuffle):
    trainer = os.getpid()

    def as_with_cuda(_, index):
        if index > 50 and os.getpid() != trainer:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        return index

    loader = shared(Rows(as_with_cuda), num_workers=0, shuffle=shuffle)
    assert sorted(values(loader)) == list(range(200))


def test_a_tensor_on_a_device_is_not_shared():
    dataset = Rows(lambda *_: {"image": torch.empty(2, device="meta")}, 10)
    with noted() as texts:
        assert next(iter(shared(dataset, num_workers=0)))["image"].is_meta
    assert len(texts) == 1 and "on the device meta" in texts[0]


def test_a_worker_init_fn_that_reads_a_setting_keeps_jobs_apart():
    def set_up(_):
        dataset = torch.utils.data.get_worker_info().dataset
        dataset.kept = dataset.args["rare"]

    def job(number, meet):
        dataset = Rows(lambda self, index: self.args["size"] + self.kept * (index == 170))
        dataset.args = {"size": 0, "rare": number}
        with noted(), shared(dataset, worker_init_fn=set_up, persistent_workers=True) as loader:
            for _ in one_after_another(number, meet):
                total = sum(values(loader))
            return total

    assert together(job) == [0, 1]
