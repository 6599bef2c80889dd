"""What can be cached, and what the caller gets."""

import collections
import copy
import dataclasses
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from cache_tools import FIRST_CHECKS, Ramps, entries
from PIL import Image
from torchvision import tv_tensors

import potluck
from potluck._samples.compare import differences
from potluck.errors import InvalidArgument

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    pixels: np.ndarray
    name: str


class Labelled(torch.Tensor):
    pass


def labelled():
    tensor = torch.arange(5000.0).as_subclass(Labelled)
    tensor.spacing = np.ones(3)
    return tensor


def read_only(array):
    array.flags.writeable = False
    return array


RESULTS = {
    "none": lambda: None,
    "scalars": lambda: (1, 2.5, "a", b"b", True, 2**80, np.float16(3), np.str_("c")),
    "containers": lambda: collections.OrderedDict(a=[Pair({1}, {"b": (2,)})]),
    "arrays": lambda: [np.arange(n, dtype=t) for n in (0, 3, 5000) for t in ("u1", ">f4", "c8")],
    "layouts": lambda: [np.arange(6000).reshape(60, 100).T, np.arange(9000)[::3], np.array(7)],
    "read-only": lambda: [read_only(np.arange(3000).astype(t)) for t in ("f4", "M8[s]", "U4")],
    "objects": lambda: np.array([{"a": 1}, None]),
    "tensors": lambda: [torch.arange(5000).to(t)[::2] for t in (torch.bfloat16, torch.bool)],
    "sparse": lambda: torch.eye(3).to_sparse(),
    "subclass": labelled,
    "boxes": lambda: tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(2, 2)),
    "image": lambda: Image.linear_gradient("L").convert("P"),
    "record": lambda: Record(np.ones((50, 50)), "a"),
}


@potluck.cache
def square(number):
    """Squares a number."""
    return number * number


@pytest.mark.parametrize("make", RESULTS.values(), ids=RESULTS)
def test_a_result_keeps_its_types(make):
    cached = potluck.cache(lambda: make(), version="1")
    for result in (cached(), cached()):
        assert type(result) is type(make())
        assert differences(make(), result) == []
        for array in result if type(result) is list else ():
            assert not isinstance(array, np.ndarray) or array.flags.writeable
    assert (cached.stats().misses, cached.stats().hits) == (1, 1)


@pytest.mark.parametrize("version", [None, "1"])
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_editing_a_result_changes_nothing_for_the_next_reader(zeros, version):
    rows = [zeros(4), zeros(4000)]
    cached = potluck.cache(lambda number: {"row": rows[number]}, version=version)
    for _ in range(FIRST_CHECKS):
        for number in (0, 1):
            result = cached(number)
            assert list(result) == ["row"] and not result["row"].any()
            result["row"] += 1
            result["more"] = 1
    assert cached.stats().misses == 2


def test_equal_arguments_of_different_types_are_different_calls():
    values = [1, 1.0, True, "1", b"1", (1,), [1], {1}, {1: 1}, None, (), 0.0, -0.0, Path("1")]
    values += [np.int64(1), np.ones(1), np.ones((1, 1)), np.ones(1, "f4"), torch.ones(1)]
    values += [Pair(1, 2), (1, 2), Record(np.ones(1), "a"), Record(np.zeros(1), "a"), range(1)]
    values += [Image.new("L", (2, 2), shade) for shade in (0, 1)]
    describe = potluck.cache(lambda value: pickle.dumps(value), version="1")
    first = [describe(value) for value in values]
    assert describe.stats().misses == len(values)
    assert [describe(copy.deepcopy(value)) for value in values] == first
    assert describe.stats().misses == len(values)


def test_an_argument_may_be_named_or_not():
    cached = potluck.cache(lambda a, b=2, **more: (a, b, more), version="1")
    assert cached(1, 3) == cached(1, b=3) == cached(b=3, a=1) == (1, 3, {})
    assert cached.stats().misses == 1
    assert (cached(3, 1), cached(1, 3, c=4)) == ((3, 1, {}), (1, 3, {"c": 4}))


def test_a_result_keeps_the_order_of_its_memory():
    def make():
        return np.ones((60, 100)).T, torch.ones(40, 40, 3).permute(2, 0, 1)

    cached = potluck.cache(make)
    for array, tensor in (cached(), cached()):
        assert (array.strides, tensor.stride()) == (make()[0].strides, make()[1].stride())


def test_an_image_counts_and_comes_back_with_its_info(tmp_path):
    Image.new("RGB", (4, 2)).save(tmp_path / "a.jpg", comment="taken")
    opened = potluck.cache(lambda: Image.open(tmp_path / "a.jpg"), version="1")
    for image in (opened(), opened()):
        assert (image.info["comment"], image.format, image.convert("L").size) == (
            b"taken",
            "JPEG",
            (4, 2),
        )
    comment = potluck.cache(lambda image: image.info["comment"], version="1")
    assert comment(image) == b"taken"
    image.info["comment"] = b"edited"
    assert comment(image) == b"edited"


def test_a_small_limit_with_a_unit_is_taken_at_its_word():
    assert potluck.cache(abs, limit="500 kB").stats().limit_bytes == 500_000


def test_a_method_is_cached_for_each_state_of_its_instance():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @potluck.cache(version="1")
        def scale(self, number):
            return self.factor * number

    assert [Scaler(factor).scale(5) for factor in (2, 3, 2)] == [10, 15, 10]
    assert (Scaler.scale.stats().misses, Scaler.scale.stats().hits) == (2, 1)


def test_a_cached_dataset_stands_for_the_one_that_it_wraps(tally):
    dataset = Ramps(tally, length=5)
    cached = potluck.cache(dataset)
    assert (len(cached), cached.width, cached[np.int64(2)][0], cached[2][0]) == (5, 1000, 2, 2)
    assert cached.stats().misses == 1
    cached.width = 3
    assert (dataset.width, len(cached[2])) == (3, 3)


def test_a_wrapper_can_be_pickled_and_copied(tally):
    assert (square.__name__, square.__doc__) == ("square", "Squares a number.")
    cube = potluck.cache(functools.partial(pow, exp=3))
    for again in (lambda it: pickle.loads(pickle.dumps(it)), copy.deepcopy):
        assert (again(cube)(2), again(potluck.cache(Ramps(tally)))[3][0]) == (8, 3)
    assert (cube.stats().misses, cube.stats().hits) == (1, 1)
    assert pickle.loads(cloudpickle.dumps(potluck.cache(lambda number: -number)))(4) == -4
    assert pickle.loads(pickle.dumps(square)).__wrapped__(3) == 9


def test_an_exception_passes_through_and_is_not_stored(cache_dir):
    cached = potluck.cache(lambda number: 1 // number)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            cached(0)
    assert entries(cache_dir) == 0


def test_threads_share_one_wrapper(tally):
    cached = potluck.cache(Ramps(tally), version="1")
    with ThreadPoolExecutor(4) as pool:
        for _ in range(2):
            assert [row[0] for row in pool.map(cached.__getitem__, range(200))] == list(range(200))
    assert tally.take() == 200


def test_what_cannot_be_stored_is_computed_with_one_warning(cache_dir):
    weight = torch.ones(1, requires_grad=True)
    for function, cause in [
        (lambda: lambda: 1, "pickled"),
        # Pickling would put it on the device that it was saved from, whichever rank loads it.
        (lambda: [torch.ones(1, device="meta")], r"device meta.*\.cpu\(\)"),
        (lambda: weight * 2, "gradients"),
    ]:
        cached = potluck.cache(function)
        with pytest.warns(UserWarning, match=cause) as caught:
            results = [cached(), cached()]
        assert len(caught) == 1
    results[0].backward()
    assert weight.grad == 2 and entries(cache_dir) == 0


def test_stats_count_calls_time_and_bytes(tally):
    cached = potluck.cache(Ramps(tally), limit=" 10 mb")
    for index in [*range(100)] * 2:
        cached[index]
    stats = cached.stats()
    assert (stats.hits, stats.misses, stats.rechecks) == (100, 100, FIRST_CHECKS)
    assert stats.saved_seconds > 0 and 400_000 < stats.size_bytes < stats.limit_bytes == 10**7


def test_the_environment_sets_the_defaults(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("POTLUCK_CACHE_DIR", "~/a b")
    monkeypatch.setenv("POTLUCK_CACHE_LIMIT", "1 GiB\n")
    for options, folder, limit in [
        ({}, "a b", 2**30),
        ({"directory": "~/c", "limit": 2e9}, "c", 2e9),
    ]:
        cached = potluck.cache(abs, **options)
        assert cached(-1) == 1
        assert (entries(tmp_path / folder), cached.stats().limit_bytes) == (1, limit)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        *[
            (abs, {"limit": bad}, "limit must")
            for bad in (0, -1, "lots", True, float("nan"), 2**70)
        ],
        *[(abs, {"limit": bad}, "ambiguous.*GB") for bad in (50, 0.5e6, " 50 ", 2**20 - 1)],
        *[(abs, {"version": bad}, "version must") for bad in ("", True, [1])],
        *[(abs, {"directory": bad}, "directory must") for bad in ("", 3, "a\0b")],
        ("50GB", {}, "by keyword"),
        (Ramps, {}, "not the class"),
        (Stream(), {}, "iterable dataset"),
        (lambda: (yield), {}, "generator"),
    ],
)
def test_bad_arguments_are_named(subject, options, message):
    with pytest.raises(InvalidArgument, match=message):
        potluck.cache(subject, **options)


def test_the_default_directory_is_that_of_the_first_use(tmp_path, monkeypatch):
    cached = potluck.cache(lambda number: number + 1)
    monkeypatch.setenv("POTLUCK_CACHE_DIR", str(tmp_path))
    assert cached(1) == 2 and entries(tmp_path) == 1
