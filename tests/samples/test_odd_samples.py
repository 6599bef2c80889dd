"""Whatever torch's loader delivers, ours does, and what it refuses is not delivered wrongly."""

import io
import sys

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data._utils.collate import default_collate_fn_map

from forked import noted
from potluck import DataLoader, _native
from potluck._fingerprint import fingerprint
from potluck._loader import pinning
from potluck._samples.compare import differences

WAYS = [{}, {"num_workers": 1}, {"num_workers": 1, "share": "s"}, {"share": "s"}]


class Made:
    def __init__(self, make, length=6):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def ragged(index):
    return {
        "audio": np.arange(2 * index, dtype="f2").reshape(2, index),
        "image": torch.arange(6.0 * index).view(3, index, 2).transpose(0, 2),
        "mask": torch.ones(index, dtype=torch.bool),
        "tokens": list(range(20 * index)),
        "boxes": [[0.5, 1.0, 2.0, 3.0]] * index,
        "huge": [2**70] * index,
        "mixed": [1, 2.0, True][:index],
        "raw": b"\0" * index,
    }


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_samples_that_vary_in_shape(options):
    samples = [
        sample
        for batch in DataLoader(Made(ragged), 3, collate_fn=list, **options)
        for sample in batch
    ]
    assert differences(samples, list(map(ragged, range(6)))) == []


@pytest.mark.parametrize("convert", ["to_sparse", "to_sparse_csr", "to_sparse_csc"])
def test_a_list_of_sparse_tensors(convert):
    tensors = [getattr(torch.eye(2) * scale, convert)() for scale in (1, 2)]
    assert [int(each.to_dense().sum()) for each in DataLoader(tensors, None)] == [2, 4]


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_gradient_flows_or_is_an_error(batch_size):
    table = torch.nn.Parameter(torch.ones(6))
    dataset = Made(lambda index: table[index] * 2)
    with noted():
        for options in ({}, {"share": "s"}):
            assert next(iter(DataLoader(dataset, batch_size, **options))).grad_fn
    with pytest.raises(RuntimeError, match="requires a gradient"):
        list(DataLoader(dataset, batch_size, num_workers=1))
    with pytest.raises(RuntimeError, match="requires a gradient"):
        list(DataLoader([table, table], 2, num_workers=1))


@pytest.mark.parametrize("options", WAYS, ids=str)
@pytest.mark.parametrize("sample", [0.5, (1, 2), np.ones(2), torch.ones(2)], ids=type)
def test_a_type_that_is_registered_for_collation(monkeypatch, options, sample):
    monkeypatch.setitem(default_collate_fn_map, type(sample), lambda batch, **_: len(batch))
    assert list(DataLoader([sample] * 3, 2, **options)) == [2, 1]


def opened(index):
    Image.new("L", (2, 2), index).save(file := io.BytesIO(), "PNG")
    return Image.open(file)


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_an_opened_image(options):
    def look(images):
        return [(image.tell(), image.format, image.getpixel((0, 0))) for image in images]

    assert list(DataLoader(Made(opened, 2), 2, collate_fn=look, **options)) == [
        [(0, "PNG", 0), (0, "PNG", 1)]
    ]


@pytest.mark.parametrize("seed", [None, -(2**63), 2**63 - 1])
def test_every_seed_fits_an_int64(seed):
    loader = DataLoader(Made(lambda _: torch.initial_seed(), 40), num_workers=1, seed=seed)
    assert {batch.dtype for batch in loader} == {torch.int64}


def test_a_stream_that_is_longer_than_its_length():
    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return iter(range(3))

    for workers, expected in [(1, 0), (2, 1)]:
        loader = DataLoader(Stream(), None, num_workers=workers)
        with noted(UserWarning) as warnings:
            assert len(loader) == 3 and sum(1 for _ in loader) == 3 * workers
        assert sum("was reported to be 3" in text for text in warnings) == expected


def test_a_worker_does_not_copy_a_list_that_it_does_not_read():
    def private_bytes(rows):
        dataset = Made(lambda _: psutil.Process().memory_full_info().uss)
        dataset.rows = [(f"{row:080}", row) for row in range(rows)]
        return int(next(iter(DataLoader(dataset, num_workers=1))))

    assert private_bytes(400_000) < private_bytes(1) + (16 << 20)


def test_a_sample_that_cannot_leave_its_worker_is_collated_there():
    loader = DataLoader(Made(lambda _: lambda: 1), 3, num_workers=1, collate_fn=len, share="s")
    with noted() as warnings:
        assert list(loader) == [3, 3]
    assert len(warnings) == 1 and "cannot be sent to another process" in warnings[0]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"num_workers": 1, "batch_size": None},
        {"num_workers": 1, "collate_fn": lambda batch: [np.stack([row[1] for row in batch])]},
        {"share": "s", "collate_fn": list},
    ],
)
def test_only_a_tensor_that_starts_a_pinned_block_points_into_it(monkeypatch, options):
    """torch tracks a copy from no other. Ordinary memory stands in for pinned memory here."""
    blocks, empty = [], torch.empty

    def allocate(*arguments, pin_memory=False, **others):
        tensor = empty(*arguments, **others)
        blocks.extend([tensor] * pin_memory)
        return tensor

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(pinning, "can_pin", lambda plan: True)
    monkeypatch.setattr(pinning, "pinned", lambda batch: batch)
    samples = [(torch.ones(64), np.ones(64))] * 80
    batches = list(DataLoader(samples, **{"batch_size": 4, "pin_memory": True, **options}))
    assert blocks
    lent = 0
    for leaf in torch.utils._pytree.tree_flatten(batches)[0]:
        address = torch.as_tensor(leaf).data_ptr()
        for block in blocks:
            if block.data_ptr() <= address < block.data_ptr() + len(block):
                lent += 1
                assert address == block.data_ptr() == leaf.untyped_storage().data_ptr()
    assert lent or "collate_fn" in options


def test_a_tensor_is_known_for_as_long_as_it_lives():
    moved = torch.ones(2)
    before = fingerprint(moved)
    for _ in range(300):
        assert not fingerprint(torch.ones(2)).opaque
        assert fingerprint(torch.ones(2).share_memory_()).opaque
    assert fingerprint(moved.share_memory_()) == before


def test_the_default_window_follows_the_memory_limit(monkeypatch):
    monkeypatch.setattr(_native, "memory_bytes", lambda: 2 << 30)
    assert DataLoader([1], share="s")._plan().share.window_bytes == 256 << 20


def test_an_unsupported_torch_gets_one_message(monkeypatch):
    monkeypatch.setattr(sys.modules["torch"], "__version__", "2.0.1+cu117")
    with pytest.raises(ValueError, match=r"needs torch 2\.1 or later, and this is torch 2\.0\.1"):
        DataLoader([1])
