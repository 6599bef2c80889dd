"""Two prepared samples are compared by their data."""

import collections
import dataclasses
import datetime
import decimal
import enum
import io
import pickle
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from potluck._samples import compare
from potluck._samples.compare import Difference, differences
from potluck._support import worker_info
from potluck._support.messages import Origin
from potluck._workers.check import Checker
from potluck._workers.fetch import Fetcher
from potluck._workers.recipe import Recipe

Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED GREEN")


@dataclasses.dataclass(slots=True)
class Target:
    boxes: object


class Tagged(torch.Tensor):
    pass


def tagged(**attributes):
    tensor = torch.ones(2).as_subclass(Tagged)
    vars(tensor).update(attributes)
    return tensor


def opened(colour):
    Image.new("RGB", (2, 2), colour).save(file := io.BytesIO(), "PNG")
    return Image.open(file)


def samples():
    grid = torch.arange(6).reshape(2, 3)
    return [
        *(None, 0, 1, True, 1.0, 1.5, float("nan"), float("inf"), 1j, 2**63, 2**63 + 1, "1", b"1"),
        *([], (), {}, {1}, {2}, [1], [True], [1.0], [1, 2], {"a": 1}, {"b": 1}, {"a": 2}),
        *({"class": "cat", "id": 1}, {"class": "cat", "id": 2}, bytearray(b"1"), bytearray(b"2")),
        *(Point(1, 2), Point(1, 3), Target(1), Target(2), SimpleNamespace(a=1), Colour.RED),
        *(Colour.GREEN, Path("a"), Path("b"), decimal.Decimal(1), datetime.date(2000, 1, 1)),
        *(collections.OrderedDict(a=1), collections.OrderedDict(a=2), collections.deque([1])),
        *(np.int64(1), np.int32(1), np.float64(1), np.True_, np.str_("1"), np.array(1)),
        *(np.array([2**62]), np.array([2**62 + 1]), np.array(["a"]), np.array(["bc"])),
        *(np.array([{}]), np.array([np.nan, 1]), np.array([0.0, 1]), np.array(["NaT"], "M8[s]")),
        *(np.zeros(1, "i1,f8"), np.ones(1, "i1,f8"), np.ones(2, ">i4")),
        *(np.ma.array([1], mask=[0]), np.ma.array([1], mask=[1])),
        *(grid, grid.T, grid + 1, grid.float(), grid.bool(), grid.bfloat16(), grid.bfloat16() + 1),
        *(grid.to_sparse(), (grid + 1).to_sparse(), torch.ones(2, requires_grad=True)),
        *(tagged(), tagged(size_in_mm=1), tagged(size_in_mm=2), torch.float32, torch.int8),
        *(opened("red"), opened("blue"), Image.new("L", (2, 2)), Image.new("L", (2, 3)), int, len),
    ]


def test_a_sample_equals_its_pickled_copy_and_nothing_else():
    copies = pickle.loads(pickle.dumps(samples()))
    for here, sample in enumerate(samples()):
        equal = [there for there, copy in enumerate(copies) if not differences(sample, copy)]
        assert equal == [here], (sample, differences(sample, copies[here]))


def test_each_difference_is_named():
    ours = {"image": np.zeros((3, 224)), "more": (1, Target(torch.zeros(2))), "a\n": 1, "b": [1]}
    theirs = {"image": np.zeros((3, 192)), "more": (1, Target(torch.full((2,), 0.3))), "a\n": 1.0}
    assert differences(ours, theirs) == [
        Difference("sample", "key 'b' is only here", True),
        Difference('sample["image"]', "shape (3, 224) against (3, 192)", False),
        Difference('sample["more"][1].boxes', "values differ by up to 0.3", False),
        Difference('sample["a\\n"]', "type int against float", True),
    ]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_only_the_last_bits_of_a_float_may_differ(dtype):
    epsilon = torch.finfo(dtype).eps
    values = torch.tensor([1, -2, 3, 0, float("nan"), float("-inf")], dtype=dtype)
    near_zero = torch.tensor([0, 0, 0, min(epsilon, 1e-7), 0, 0], dtype=dtype)
    assert not differences(values, values * (1 + epsilon) + near_zero)
    assert differences(values, values * (1 + 32 * epsilon))
    assert differences(values, values + 1000 * near_zero)


def test_a_huge_value_does_not_hide_the_others():
    for huge in ([np.finfo("f4").min] * 9, [1e9]):
        assert differences(np.float32([*huge, 1, 1, 1]), np.float32([*huge, 1, 1, 1.01]))


@pytest.mark.parametrize(
    ("has_model", "shifts", "differing"),
    [
        (True, {"score": 1e-3}, None),
        (False, {"score": 1e-3}, "score"),
        (True, {"score": 0.1}, "score"),
        (True, {"score": float("nan")}, "score"),
        (True, {"weight": 1e-3}, "weight"),
        (True, {"label": 1}, "label"),
    ],
)
def test_a_models_rounding_is_measured_by_its_own_field(monkeypatch, has_model, shifts, differing):
    monkeypatch.setattr(worker_info, "has_called_model", has_model)
    rows = [{"score": score, "weight": score / 1000, "label": 1000} for score in (0.0, 2.0, 1e-5)]
    recipe = Recipe(rows, None, None, True, False, False, False)
    checker = Checker(recipe, Fetcher(recipe, None))
    for keys in ([0, 1], [2]):
        theirs = [{name: it + shifts.get(name, 0) for name, it in rows[k].items()} for k in keys]
        verdict = checker.check(Origin(keys, keys), theirs)
        assert f'["{differing}"]' in verdict.difference if differing else verdict is None


def test_the_address_of_a_transform_is_no_difference():
    def traced(address, name="Flip"):
        return tagged(_applied_operations=[{"class": name, "id": address}])

    assert not differences(traced(1), traced(2))
    assert differences(traced(1), traced(1, "Zoom"))


def test_what_cannot_be_read_differs_in_structure():
    for make in (threading.Lock, lambda: (row for row in ()), lambda: lambda: 1):
        (found,) = differences([make()], [make()])
        assert (found.path, found.is_structural) == ("sample[0]", True)


def test_cycles_depth_and_endless_objects_end(monkeypatch):
    def ring(label):
        first = inner = [label]
        for _ in range(5000):
            inner = [inner]
        first.append(inner)
        return first

    class Endless:
        def __getstate__(self):
            return {"next": Endless()}

    assert not differences(ring(1), ring(1))
    assert len(differences(ring(1), ring(2))) == 1
    monkeypatch.setattr(compare, "_MAX_PARTS", 1000)
    assert differences(Endless(), Endless())[-1].is_structural
