"""Samples that raise or kill their worker, and bad arguments."""

import errno
import faulthandler
import re

import pytest
import torch

from harness import TrainerError
from potluck import DataLoader, errors
from samples import Samples, assert_exact, indices_of, one_pass, rows_of, stack

MODES = {
    "inline": {},
    "private": {"num_workers": 2},
    "private collate": {"num_workers": 2, "collate_fn": stack},
    "shared": {"num_workers": 2, "share": "a"},
    "shared collate": {"num_workers": 2, "share": "a", "collate_fn": stack},
    "standby": {"share": "a"},
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


class InBatches(Samples):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def quietly(_):
    faulthandler.disable()


@every_mode
@pytest.mark.parametrize("cls", [Samples, InBatches])
def test_an_exception_keeps_its_type_traceback_and_index(mode, cls):
    batches = iter(DataLoader(cls(traps={17: "raise"}), 10, shuffle=True, **mode))
    rows = []
    with pytest.raises(LookupError) as caught:
        for batch in batches:
            rows += rows_of(batch)
    assert caught.type is LookupError
    if mode:
        assert caught.match(r"(?s)dataset\[17\].*in _spring.*no such")
    else:
        # As under torch, the script gets the very exception that the dataset raised.
        assert caught.value.args == ("no such sample: 17",)
        assert caught.traceback[-1].name == "_spring"
        assert cls is InBatches or caught.value.__notes__ == ["dataset[17] failed"]
    rows += one_pass(batches)
    assert len(set(indices_of(rows))) == len(rows) == 190


def test_unusual_exceptions_arrive_too():
    class Local(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} and {two}")

    class Raising(Samples):
        def __getitem__(self, index):
            raise [
                Local(1, 2),
                KeyError("k"),
                FileNotFoundError(errno.ENOENT, "gone", "a.jpg"),
                UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
                StopIteration(),
            ][index]

    batches = iter(DataLoader(Raising(5), num_workers=1))
    for index, cls in enumerate([Local, KeyError, FileNotFoundError, UnicodeDecodeError]):
        with pytest.raises(cls) as caught:
            next(batches)
        assert f"dataset[{index}] failed" in f"{caught.value} {caught.value.__cause__}"
    with pytest.raises(RuntimeError, match="StopIteration"):
        next(batches)


def test_an_exception_is_not_stored_for_later_trainers(start, tmp_path):
    dataset = {"folder": str(tmp_path), "traps": {17: "raise once"}}
    unlucky = start(dataset)
    with pytest.raises(TrainerError, match=r"dataset\[17\]"):
        unlucky.finish()
    assert_exact(start(dataset).finish(), 200)


@pytest.mark.parametrize("kind", [ZeroDivisionError, TimeoutError])
def test_errors_of_other_user_code_arrive(kind):
    def fail(_):
        raise kind("mine")

    for options in ({"collate_fn": fail}, {"worker_init_fn": fail}):
        for share in (None, "a"):
            with pytest.raises(kind, match="mine") as raised:
                list(DataLoader(Samples(), num_workers=1, share=share, **options))
            assert not isinstance(raised.value, errors.Unavailable)
    with pytest.raises(Exception, match=r"(?s)dataset\[1\].*pickle"):
        list(DataLoader([1, lambda: 2], 2, num_workers=1))


@pytest.mark.lengthy
@pytest.mark.parametrize("share", [None, "a"])
@pytest.mark.parametrize("cls", [Samples, InBatches])
def test_a_sample_that_always_kills_its_worker_is_named(share, cls):
    dataset = cls(traps={17: "crash"})
    loader = DataLoader(dataset, 10, True, num_workers=2, share=share, worker_init_fn=quietly)
    with pytest.raises(errors.Internal, match=r"dataset\[17\] killed its worker"):
        list(loader)


def test_workers_that_cannot_start_are_not_restarted_for_ever():
    import os

    with pytest.raises(errors.Internal, match=r"keep dying .* status 3"):
        list(DataLoader(Samples(), num_workers=1, worker_init_fn=lambda _: os._exit(3)))


@every_mode
def test_skip_substitutes_counts_and_logs(mode, caplog):
    bad = dict.fromkeys(range(3, 200, 10), "raise")
    loader = DataLoader(Samples(traps=bad), 16, shuffle=True, on_error="skip", **mode)
    rows = one_pass(loader)
    assert len(set(rows)) == len(rows) == 200
    assert set(indices_of(rows)) == set(range(200)) - set(bad)
    assert loader.stats().skipped >= 20
    assert re.search(r"skipped a sample: dataset\[\d*3\] raised .LookupError", caplog.text)


def test_skip_covers_crashes_and_repeats_with_a_seed():
    def run(trap, **options):
        dataset = Samples(traps={17: trap})
        return one_pass(DataLoader(dataset, 16, True, seed=3, on_error="skip", **options))

    expected = run("raise")
    assert run("raise", num_workers=1, collate_fn=stack) == expected
    assert run("crash", num_workers=2, share="a", worker_init_fn=quietly) == expected


@every_mode
def test_skip_gives_up_when_most_samples_fail(mode):
    bad = {index: "raise" for index in range(200) if index % 10}
    with pytest.raises(errors.PotluckError, match="most samples fail"):
        list(DataLoader(Samples(traps=bad), 16, shuffle=True, on_error="skip", **mode))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": "8"},
        {"num_workers": -1},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"prefetch_factor": 0, "num_workers": 1},
        {"prefetch_factor": 10**6, "num_workers": 1},
        {"persistent_workers": True},
        {"multiprocessing_context": "thread", "num_workers": 1},
        {"collate_fn": 3},
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"drop_last": True, "batch_size": None},
        {"share": ""},
        {"share": True},
        {"share": "x" * 5000},
        {"order": "random"},
        {"order": "any"},
        {"order": "latest"},
        {"seed": 1, "order": "any", "shuffle": True},
        {"seed": 1.5},
        {"window": "lots"},
        {"window": "1,5 GiB"},
        {"window": 0},
        {"window": "-1GiB"},
        {"fingerprint": 3},
        {"on_error": "ignore"},
        {"output": "tensorflow"},
        {"pin_memory": True, "output": "numpy"},
    ],
    ids=lambda options: f"{options!r:.60}",
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DataLoader(Samples(), **options)


def test_arguments_may_be_typed_loosely():
    from potluck._loader.arguments import window_bytes

    assert {window_bytes(size) for size in ("1GiB", " 1 gib\n", "1024 MiB", "1Gi", 2**30)} == {
        2**30
    }
    assert {window_bytes(size) for size in ("1g", "1 GB", "1000mb", 1e9)} == {10**9}
    loader = DataLoader([1], shuffle=True, order=" Any", on_error="SKIP", output="Torch ")
    assert torch.equal(next(iter(loader)), torch.tensor([1]))
