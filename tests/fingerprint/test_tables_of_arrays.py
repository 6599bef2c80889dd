"""Long lists of small arrays and tensors, which native code reads before every pass."""

import sys

import numpy as np
import pytest
import torch
from fingerprints import digest

from potluck._fingerprint import Tables, fingerprint

LENGTH = 10_000
LISTS = {
    "arrays": lambda: [np.zeros(4) for _ in range(LENGTH)],
    "views of an array": lambda: list(np.zeros((LENGTH, 4))),
    "tensors": lambda: [torch.zeros(4) for _ in range(LENGTH)],
    "views of a tensor": lambda: list(torch.zeros(LENGTH, 4)),
}


@pytest.mark.parametrize("make", LISTS.values(), ids=LISTS)
def test_no_python_code_runs_for_a_row_and_an_edit_in_place_shows(make):
    rows, tables, calls = make(), Tables(), []
    before = digest(rows, tables=tables)
    sys.setprofile(lambda _, event, __: event == "call" and calls.append(None))
    try:
        assert digest(rows, tables=tables) == before
    finally:
        sys.setprofile(None)
    assert len(calls) < LENGTH
    rows[LENGTH // 2][3] = 1
    assert digest(rows, tables=tables) != before


def test_a_tensor_counts_by_its_values_in_any_layout_and_any_release_of_torch(monkeypatch):
    values = torch.arange(6.0).view(2, 3)
    expected = digest([values] * 40)
    transposed = values.t().contiguous().t()
    assert digest([transposed] * 40) == expected != digest([values.t()] * 40)
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)
    assert digest([values] * 40) == digest([transposed] * 40) == expected


def test_a_negated_view_differs_from_its_memory():
    number = torch.tensor(1j)
    assert digest([number.conj().imag] * 40) != digest([number.imag] * 40)


@pytest.mark.parametrize("length", [40, LENGTH])
def test_one_row_in_shared_memory_makes_the_list_opaque(length):
    rows = [torch.zeros(4) for _ in range(length)]
    rows[-2] = torch.zeros(4).share_memory_()
    assert f"[{length - 2}]" in fingerprint(rows).opaque


def test_rows_that_were_moved_to_shared_memory_for_a_spawned_worker_stay_readable():
    views, separate = list(torch.zeros(LENGTH, 4)), [torch.zeros(4) for _ in range(40)]
    before = digest([views, separate])
    for tensor in views[0], *separate:
        tensor.share_memory_()
    assert digest([views, separate]) == before
