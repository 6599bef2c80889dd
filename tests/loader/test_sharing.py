"""Separately started trainers that share one feed."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from harness import assert_nothing_left, feeds, potluck, wait_until
from potluck import DataLoader
from samples import ADMISSION, Samples, assert_exact, calls, indices_of, one_pass, rows_of


def read_together(trainers, count=1):
    for trainer in trainers:
        trainer.read_in_background(count)
    for trainer in trainers:
        trainer.answer()


def finish_together(trainers, total=1):
    for trainer in trainers:
        trainer.finish_in_background(total)
    return [trainer.answer() for trainer in trainers]


@pytest.mark.lengthy
@pytest.mark.parametrize("workers", [0, 1])
def test_four_trainers_cost_about_one(start, tmp_path, workers):
    dataset = {"length": 1000, "delay": 0.0005, "folder": str(tmp_path)}
    trainers = [start(dataset, num_workers=workers) for _ in range(4)]
    read_together(trainers)
    for passes in finish_together(trainers, 2):
        assert_exact(passes, 1000)
    assert calls(tmp_path) < 1.1 * 2000 + 3 * ADMISSION

    stats = trainers[0].stats()
    assert stats.delivered == stats.hits + stats.misses == 2000
    assert 2000 <= stats.prepared <= calls(tmp_path)
    for trainer in trainers:
        trainer.quit()
    assert_nothing_left()


@pytest.mark.lengthy
def test_late_slow_and_different_trainers_all_get_exact_passes(start, tmp_path):
    dataset = {"length": 501, "width": 512, "folder": str(tmp_path)}
    kinds = [
        ({"batch_size": 7}, 0.0),
        ({"batch_size": 64, "collate_fn": "stack_and_scribble", "num_workers": 2}, 0.02),
        ({"batch_size": None, "num_workers": 0}, 0.0005),
        ({"batch_size": 16, "collate_fn": "stack", "num_workers": 0}, 0.01),
    ]
    trainers = []
    for options, _ in kinds:
        trainers.append(start(dataset, window="400 KiB", **options))
        read_together(trainers, 3)
    for trainer, (_, pause) in zip(trainers, kinds, strict=True):
        trainer.finish_in_background(3, pause)
    for trainer in trainers:
        assert_exact(trainer.answer(), 501)
    assert calls(tmp_path) < 4 * 3 * 501


@pytest.mark.parametrize("workers", [0, 1])
def test_trainers_without_torch_get_arrays_and_share(start, workers):
    first, second = (start(has_torch=False, num_workers=workers) for _ in range(2))
    assert_exact(first.finish(), 200)
    assert_exact(second.finish(), 200)
    assert second.stats().hits > 0
    assert second.column_types() == {"numpy.ndarray"}


@pytest.mark.parametrize("has_torch", [True, False])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_trainer_that_shares_nothing_gets_tensors_if_it_has_torch(start, has_torch, workers):
    trainer = start(has_torch=has_torch, share=None, num_workers=workers)
    assert_exact(trainer.finish(2), 200)
    assert trainer.column_types() == {"torch.Tensor" if has_torch else "numpy.ndarray"}
    trainer.quit()


def test_nobody_waits_for_a_trainer_that_does_not_read(start):
    idle, busy = start(window=4096), start()
    idle.read()
    assert_exact(busy.finish(5), 200)
    assert_exact(idle.finish(2), 200)


def test_a_trainer_without_workers_uses_those_of_others(start):
    lender, guest = start(), start(num_workers=0)
    lender.read()
    guest.read()
    (helper,) = guest.workers()
    os.kill(helper, signal.SIGSTOP)
    assert_exact(guest.finish(), 200)


@pytest.mark.lengthy
def test_thousands_of_batches_can_be_kept_with_few_descriptors(start):
    limited = ["prlimit", "--nofile=256"]
    dataset = {"length": 3000, "width": 1024}
    keeper = start(dataset, limited, batch_size=1, window="1MiB")
    other = start(dataset, limited).finish_in_background(2)
    rows = keeper.new_pass(keeps_batches=True)
    assert_exact([rows], 3000)
    assert_exact(other.answer(), 3000)


@pytest.mark.lengthy
def test_with_a_seed_the_bytes_depend_on_nothing_else(start, tmp_path):
    dataset = {"folder": str(tmp_path)}
    expected = start(dataset, seed=7, share=None, num_workers=0).finish(2)
    assert_exact(expected, 200)
    assert start(dataset, seed=7, share=None, num_workers=3).finish(2) == expected
    assert start(dataset, seed=8, share=None).finish(2) != expected

    before = calls(tmp_path)
    company = [
        start(dataset, seed=7),
        start(dataset, seed=7, num_workers=0, batch_size=5),
        start(dataset, seed=7, num_workers=2, batch_size=33, collate_fn="stack"),
    ]
    read_together(company)
    assert finish_together(company, 2) == [expected] * 3
    assert calls(tmp_path) - before < 1.1 * 400 + 2 * 2 * ADMISSION


def test_validation_loaders_share_without_a_seed(start, tmp_path):
    trainers = [start({"folder": str(tmp_path)}, shuffle=False) for _ in range(2)]
    read_together(trainers)
    for passes in finish_together(trainers, 2):
        assert [indices_of(rows) for rows in passes] == [list(range(200))] * 2
        assert_exact(passes, 200)
    assert calls(tmp_path) < 1.1 * 400 + 2 * ADMISSION


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_rebuilt_loader_gets_fresh_copies(shuffle):
    loaders = [DataLoader(Samples(), 8, shuffle, num_workers=1, share="a") for _ in range(3)]
    assert_exact([one_pass(loader) for loader in loaders], 200)


def test_abandoned_passes_cover_the_whole_dataset():
    loader = DataLoader(Samples(), 10, shuffle=True, num_workers=1, share="a")
    rows = [rows_of(batch) for _ in range(4) for _, batch in zip(range(5), loader, strict=False)]
    assert_exact([[row for batch in rows for row in batch]], 200)
    assert_exact([one_pass(loader)], 200)


def test_drop_last_drops_a_random_remainder():
    loader = DataLoader(Samples(203), 10, True, num_workers=1, share="a", drop_last=True)
    dropped = [frozenset(range(203)) - set(indices_of(one_pass(loader))) for _ in range(3)]
    assert [len(indices) for indices in dropped] == [3, 3, 3]
    assert len(set(dropped)) == 3


def test_two_iterators_of_one_loader_are_both_exact():
    loader = DataLoader(Samples(), 10, shuffle=True, num_workers=1, share="a")
    pairs = list(zip(loader, loader, strict=True))
    for side in range(2):
        assert_exact([[row for pair in pairs for row in rows_of(pair[side])]], 200)


@pytest.mark.parametrize("options", [{}, {"fingerprint": "v1"}])
def test_a_dataset_that_changes_moves_to_another_feed(start, options):
    changed, unchanged = start(**options), start(**options)
    finish_together([changed, unchanged])
    changed.set_width(3)
    with ThreadPoolExecutor() as threads:
        widths = threads.map(lambda it: it.widths(in_new_pass=True), [changed, unchanged])
    assert list(widths) == [{3}, {16}]
    assert [len(feed["trainers"]) for feed in feeds()] == [1, 1]


@pytest.mark.lengthy
def test_a_replacement_worker_never_brings_a_changed_dataset_into_the_feed(start):
    changed, other = start({"length": 4000}), start({"length": 4000}, num_workers=0)
    read_together([changed, other])
    changed.set_width(3)
    os.kill(changed.workers()[0], signal.SIGKILL)
    assert_exact(changed.finish(), 4000)
    assert other.widths(in_new_pass=False) == {16}


def test_what_cannot_be_fingerprinted_works_alone_and_says_why():
    import socket

    dataset = Samples()
    with socket.socket() as dataset.client:
        loader = DataLoader(dataset, 8, shuffle=True, num_workers=1, share="a")
        with pytest.warns(UserWarning, match=r"dataset\.client") as warnings:
            assert_exact([one_pass(loader), one_pass(loader)], 200)
        assert len([w for w in warnings if "share=" in str(w.message)]) == 1
        assert feeds() == []

        with DataLoader(dataset, 8, True, num_workers=1, share="a", fingerprint="v1") as vouched:
            one_pass(vouched)
            assert len(feeds()) == 1


def test_a_probe_that_does_not_repeat_works_alone():
    class Unseeded(Samples):
        def __getitem__(self, index):
            return np.random.default_rng().random()

    with pytest.warns(UserWarning, match="differs between two tries"):
        assert len(list(DataLoader(Unseeded(), 100, share="a"))) == 2


def test_the_audit_tells_apart_what_only_the_samples_show(tmp_path):
    class FromFile(Samples):
        def __getitem__(self, index):
            # Potluck notes the files that are opened, but not where a link points.
            return int(os.readlink(tmp_path / "value"))

    loaders = []
    with pytest.warns(UserWarning, match="2 against 1"):
        for value in (1, 2):
            (tmp_path / "value").unlink(missing_ok=True)
            (tmp_path / "value").symlink_to(str(value))
            loaders.append(DataLoader(FromFile(), 200, True, num_workers=1, share="a"))
            assert set(next(iter(loaders[-1])).tolist()) == {value}
    assert len(feeds()) == 2


def test_status_and_the_joining_line(start):
    name = "../a \x1b[31m/b"
    first = start(share=name, persistent_workers=True)
    second = start(share=f" {name}\n", num_workers=2, persistent_workers=True)
    first.finish()
    second.finish()
    assert "no other trainer yet" in first.log()
    assert f"sharing with 1 other trainer (pid {first.pid}) and 1 worker" in second.log()

    (feed,) = feeds()
    assert feed["name"] == name
    assert [trainer["pid"] for trainer in feed["trainers"]] == [first.pid, second.pid]
    assert sorted(w["pid"] for w in feed["workers"]) == sorted(first.workers() + second.workers())
    # On a busy machine the second may start on its own workers before it is admitted.
    own = second.stats().misses
    assert (feed["delivered"], feed["hits"], feed["misses"]) == (400, 200 - own, 200 + own)
    assert 200 + own <= feed["prepared"] <= 400 + 2 * ADMISSION
    assert feed["delivered_per_prepared"] == pytest.approx(400 / feed["prepared"])
    assert own or feed["prepared"] == 200
    assert 0 < feed["window_bytes"] < feed["window_limit"] == 1 << 30
    text = potluck("status")
    assert f"{feed['delivered_per_prepared']:.2f} delivered per sample prepared" in text
    assert "\x1b" not in text + first.log()

    first.quit()
    second.quit()
    wait_until(lambda: potluck("status") == "No feeds are running.\n")


@pytest.mark.lengthy
def test_memory_stays_within_the_window_and_the_prefetch(start):
    dataset = {"length": 400, "width": 8192}
    trainers = [start(dataset, window="2MiB") for _ in range(2)]
    trainers[0].read()
    trainers[1].finish(10)
    (feed,) = feeds()
    batch = 8 * 8192 * 8
    assert feed["window_bytes"] <= 2 << 20
    assert feed["shared_bytes"] <= (2 << 20) + 2 * 4 * batch


@pytest.mark.lengthy
def test_the_window_fills_only_for_a_trainer_that_lags(start):
    dataset, mib = {"length": 200, "width": 1 << 17}, 1 << 20
    first = start(dataset, persistent_workers=True)
    first.finish()
    assert 32 * mib < feeds()[0]["window_bytes"] <= 64 * mib
    late = start(dataset)
    late.read()
    first.finish(2)
    assert feeds()[0]["window_bytes"] > 200 * mib
    assert_exact(late.finish(), 200)
    assert late.stats().misses == 0


SWEEP = """
    import json, multiprocessing, sys, datasets, torchvision
    from torchvision import transforms as T
    from potluck import DataLoader

    def build(root, crop=8, mean=0.5, flip=0.5, scale=1, files=None, kind="folder"):
        global SCALE
        SCALE = scale
        if kind == "hugging face":
            rows = datasets.Dataset.from_dict({"x": list(range(12))})
            return rows.with_transform(lambda batch: {"x": [x * SCALE for x in batch["x"]]})
        steps = [T.RandomCrop(crop), T.RandomHorizontalFlip(flip), T.ToTensor()]
        steps += [T.Normalize(mean, 1), lambda image: image * SCALE]
        folder = torchvision.datasets.ImageFolder(root, T.Compose(steps))
        folder.samples = folder.samples[:files]
        return folder

    multiprocessing.set_start_method("fork")
    hits, loaders = [], []
    for options in json.loads(sys.argv[2]):
        workers = {"num_workers": 1, "persistent_workers": True}
        loader = DataLoader(build(sys.argv[1], **options), 4, True, share="sweep", **workers)
        list(loader)
        loaders.append(loader)
        hits.append(loader.stats().hits)
    print(json.dumps(hits), flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_real_pipelines_share_when_equal_and_never_otherwise(tmp_path):
    for number in range(12):
        path = tmp_path / "images" / str(number % 2) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (number, 0, 0)).save(path)
    (tmp_path / "sweep.py").write_text(textwrap.dedent(SWEEP))

    def run(variants):
        command = [sys.executable, "sweep.py", tmp_path / "images", json.dumps(variants)]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, cwd=tmp_path, stdin=pipe, stdout=pipe, text=True)

    same = [{}, {"kind": "hugging face"}]
    different = [{"crop": 9}, {"mean": 0.51}, {"flip": 0.501}, {"scale": 2}, {"files": 11}]
    different.append({"kind": "hugging face", "scale": 2})
    with run(same) as first:
        assert json.loads(first.stdout.readline()) == [0, 0]
        with run(different + same) as second:
            assert json.loads(second.stdout.readline()) == [0] * 6 + [12, 12]
            assert len(feeds()) == 8
