"""Datasets that hold other libraries' handles and generators."""

import itertools

import albumentations
import cv2
import h5py
import lmdb
import numpy as np
import pytest
import torch
import torchvision

from forked import noted, one_after_another, together
from harness import feeds
from potluck import DataLoader

pytestmark = pytest.mark.slow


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


def test_unshared_albumentations_has_torchs_bits_and_resumes():
    def make(cls=DataLoader):
        return cls(Augmented(), 4, True, num_workers=2, generator=torch.Generator().manual_seed(0))

    first, second = make(), make()
    with noted(UserWarning):
        seen = list(itertools.islice(first, 5))
        second.load_state_dict(first.state_dict())
        seen += second
    assert torch.equal(torch.cat(seen), torch.cat(list(make(torch.utils.data.DataLoader))))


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


def test_opencvs_draws_are_torchs_also_after_a_resume():
    def make(cls=DataLoader):
        dataset = Rows(lambda index: cv2.randu(np.zeros(1), 0, 1)[0] if index % 7 == 3 else 0.0)
        return cls(dataset, 4, num_workers=2)

    loader, seen = make(), []
    for count in (5, 3, None):
        seen += itertools.islice(loader, count)
        state, loader = loader.state_dict(), make()
        loader.load_state_dict(state)
    assert torch.equal(torch.cat(seen), torch.cat(list(make(torch.utils.data.DataLoader))))


def read_h5py(path):
    with h5py.File(path) as file:
        return file["value"][()]


def write_h5py(path, value):
    with h5py.File(path, "w") as file:
        file["value"] = value


def write_image(path, value):
    cv2.imwrite(path, np.full((1, 1), value, np.uint8))


@pytest.mark.parametrize(
    ("read", "write"),
    [
        (read_h5py, write_h5py),
        (lambda path: cv2.imread(path).max(), write_image),
        (lambda path: torchvision.io.read_image(path).max(), write_image),
        (lambda path: torchvision.io.decode_image(path).max(), write_image),
    ],
    ids=["h5py", "OpenCV", "read_image", "decode_image"],
)
def test_a_file_that_compiled_code_reads_is_checked_too(tmp_path, read, write):
    path = str(tmp_path / "value.png")

    class OneFile(Rows):
        def __len__(self):
            return 4000

    def job(number, meet):
        dataset = OneFile(lambda index: int(read(path)) if index == 3900 else 0)
        with DataLoader(dataset, 100, num_workers=1, persistent_workers=True, share="a") as loader:
            for _ in one_after_another(number, meet):
                write(path, number)
                total = sum(batch.sum().item() for batch in loader)
            return total

    assert together(job) == [0, 1]


def test_monai_inverts_a_sample_of_another_job(monai):
    def job(number, meet):
        # The second job's transforms lie at other addresses.
        earlier = [monai.transforms.RandFlipd("image") for _ in range(50 * number)]
        steps = [monai.transforms.RandFlipd("image", 0.5), monai.transforms.SpatialPadd("image", 9)]
        transform, image = monai.transforms.Compose(steps), torch.arange(5.0)[None]
        dataset = monai.data.Dataset([{"image": image}] * 100, transform)
        options = {"num_workers": 1, "persistent_workers": True, "share": "a"}
        with DataLoader(dataset, None, True, **options) as loader:
            for _ in one_after_another(number, meet):
                samples = list(loader)
            assert all(torch.equal(transform.inverse(it)["image"], image) for it in samples)
            return len(earlier), loader.stats().hits

    assert together(job)[1][1] > 50
