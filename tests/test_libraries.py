"""Datasets that hold other libraries' handles and generators."""

import albumentations
import h5py
import lmdb
import numpy as np
import pytest

from harness import feeds
from potluck import DataLoader


class Augmented:
    def __init__(self):
        self.transform = albumentations.Compose([albumentations.RandomCrop(4, 4)], seed=1)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        image = np.arange(2000 * 2000, dtype=np.float32).reshape(2000, 2000, 1)
        return self.transform(image=image)["image"][0, 0, 0]


@pytest.mark.parametrize("options", [{"share": "a"}, {"seed": 1}])
def test_albumentations_differs_in_every_worker_and_pass(options):
    loader = DataLoader(Augmented(), 4, shuffle=True, num_workers=2, **options)
    corners = [corner for _ in range(2) for batch in loader for corner in batch.tolist()]
    # Two of 128 crops may coincide by chance. Workers with one seed would repeat half of them.
    assert len(set(corners)) >= 126
    assert len(feeds()) == ("share" in options)


class Rows:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return self.read(index)


def assert_shared_and_whole(dataset):
    with DataLoader(dataset, 8, shuffle=True, num_workers=2, share="a") as loader:
        assert sorted(value for batch in loader for value in batch.tolist()) == list(range(50))
        assert len(feeds()) == 1


def test_h5py(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["rows"] = np.arange(50)
    with h5py.File(tmp_path / "rows.h5") as file:
        assert_shared_and_whole(Rows(lambda index: file["rows"][index]))


def test_lmdb(tmp_path):
    with lmdb.open(str(tmp_path)) as store, store.begin(write=True) as transaction:
        for index in range(50):
            transaction.put(bytes([index]), str(index).encode())

    def read(index):
        with readable.begin() as transaction:
            return int(transaction.get(bytes([index])))

    with lmdb.open(str(tmp_path), readonly=True, lock=False) as readable:
        assert_shared_and_whole(Rows(read))
