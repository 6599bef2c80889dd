"""What `potluck run` prints when a script ends. Each piece of advice is followed, too."""

import os
import random
import re
import sqlite3
import subprocess
import sys
import time

import pytest
import torch
from as_run import under_run
from PIL import Image
from torch.utils import data

import potluck
from forked import in_step, noted, one_after_another
from harness import stretched
from potluck._commands.run.last_lines import lines

NO_LOADER = "potluck: the script built no loader"


class Rows(data.Dataset):
    def __init__(self, length=300, split="train", seconds=0):
        self.length, self.split, self.seconds = length, split, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index, random.getrandbits(62)


def number_before(words, line):
    return int(re.search(rf"(\d+) {words}", line)[1])


def run(folder, script, *command):
    (folder / "train.py").write_text(script)
    command = [sys.executable, "-m", "potluck", "run", *(command or ["train.py"])]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)
    return done.returncode, done.stderr


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("", 0),
        ("raise SystemExit(3)", 3),
        ("1 / 0", 1),
        ("import os; os.fork() and os.wait()", 0),
        ("import os, sys; os.system(sys.executable + ' -c pass')", 0),
        ("import sys; sys.stdout.close()", 0),
    ],
)
def test_a_script_without_a_loader_is_told_so_once(tmp_path, script, status):
    returned, errors = run(tmp_path, script)
    assert returned == status and errors.count("potluck: ") == 1
    assert errors.splitlines()[-1].startswith(NO_LOADER)


LAUNCHED = """
import os, sys
if not sys.argv[1:]:
    sys.exit(os.system(f"{sys.executable} train.py child") and 5)
from torch.utils.data import DataLoader
list(DataLoader(range(12), 4, num_workers=1))
if not os.fork():
    sys.exit()
os.wait()
next(iter(DataLoader(range(7), 4)))
raise KeyError
"""


@pytest.mark.lengthy
def test_only_the_process_that_has_read_prints_and_also_after_an_error(tmp_path):
    status, errors = run(tmp_path, LAUNCHED)
    assert status == 5 and errors.count("potluck: ") == 2
    error, first, second = errors.splitlines()[-3:]
    assert error == "KeyError"
    assert first.startswith("potluck: range of 12: delivered 12 samples, 0 from other jobs")
    assert second.startswith("potluck: range of 7: delivered 4 samples")


def test_there_is_one_line_for_each_dataset():
    class ByTorch(data.DataLoader):
        def _get_iterator(self):
            return data.dataloader._SingleProcessDataLoaderIter(self)

    def job(*_):
        train = Rows(20)
        for epoch in range(3):
            train.steps = epoch
            list(data.DataLoader(train, 4))
            list(data.DataLoader(Rows(20, "val"), 4))
        list(potluck.DataLoader(Rows(5)))
        with noted():
            list(ByTorch(Rows(6)))
        data.DataLoader(Rows(7))
        for length in range(30, 70):
            next(iter(data.DataLoader(Rows(length))))
        return lines()

    [(train, val, own, by_torch, *others, rest)] = under_run(job)
    for line in train, val:
        assert line.startswith("Rows of 20: delivered 60 samples through 3 loaders, 0 from other")
    assert own.startswith("Rows of 5: delivered 5 samples, ")
    assert by_torch == "Rows of 6 was read by torch, because its class makes its own iterator"
    assert rest.startswith(f"all further datasets: delivered {40 - len(others)} samples")


def second_jobs_line(make_loader, **options):
    def job(number, meet):
        loader = make_loader(number)
        with noted():
            for _ in one_after_another(number, meet):
                list(loader)
        return lines()

    [line] = under_run(job, 2, share="s", **options)[1]
    return line, number_before("from other jobs", line)


def test_the_advice_of_workers_to_share():
    def with_workers(count):
        return second_jobs_line(lambda _: data.DataLoader(Rows(), 10, num_workers=count))

    line, hits = with_workers(0)
    assert "is not shared: set num_workers" in line and hits == 0
    line, hits = with_workers(1)
    assert "is not shared" not in line and hits > 200


@pytest.mark.lengthy
def test_the_advice_of_a_worker_to_share_a_stream():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(400))

    def with_workers(count):
        options = {"num_workers": count, "generator": torch.Generator().manual_seed(0)}
        return second_jobs_line(lambda _: data.DataLoader(Stream(), 10, **options))

    line, hits = with_workers(0)
    assert re.search("is not shared: set num_workers .* to 1", line) and hits == 0
    line, hits = with_workers(1)
    assert "is not shared" not in line and hits > 200


def test_the_advice_of_any_order():
    def make_loader(number):
        generator = torch.Generator().manual_seed(number)
        return data.DataLoader(Rows(), 10, True, num_workers=1, generator=generator)

    line, hits = second_jobs_line(make_loader)
    assert "--order any" in line and hits < 30
    line, hits = second_jobs_line(make_loader, order="any")
    assert "--order" not in line and hits > 200


def test_jobs_that_share_one_order_are_not_told_to_give_it_up():
    def job(_, meet):
        torch.manual_seed(0)
        in_step(data.DataLoader(Rows(), 10, True, num_workers=1), meet)
        return lines()[0]

    both = under_run(job, 2, share="s")
    assert sum(number_before("from other jobs", line) for line in both) > 200
    assert not any("--order" in line for line in both)


def test_the_advice_of_a_warning_is_repeated():
    def make_loader(_):
        (dataset := Rows()).database = sqlite3.connect(":memory:")
        return data.DataLoader(dataset, 10, num_workers=1)

    line, hits = second_jobs_line(make_loader)
    assert "vouch" in line and hits == 0
    line, hits = second_jobs_line(make_loader, fingerprint="v1")
    assert "vouch" not in line and hits > 200


class Overlapping(Rows):
    """A sample says how many others were being prepared when it was done."""

    def __init__(self, folder):
        super().__init__(24, seconds=stretched(0.03))
        self.folder = folder

    def __getitem__(self, index):
        (mark := self.folder / str(index)).touch()
        super().__getitem__(index)
        at_once = len(os.listdir(self.folder))
        mark.unlink()
        return at_once


@pytest.mark.lengthy
@pytest.mark.skipif(potluck._native.cpus() < 2, reason="one CPU has room for one worker")
@pytest.mark.parametrize("workers", [0, 1])
def test_the_advice_of_more_workers(tmp_path, workers):
    def read(count):
        def job(*_):
            return max(data.DataLoader(Overlapping(tmp_path), None, num_workers=count)), *lines()

        return under_run(job)[0]

    at_once, line = read(workers)
    advised = re.search(rf"raise num_workers .* from {workers} to as many as (\d+)", line)
    assert at_once == 1 and read(min(int(advised[1]), 4))[0] > 1


@pytest.mark.lengthy
def test_the_advice_of_persistent_workers():
    def read(is_persistent):
        def job(*_):
            options = {"persistent_workers": is_persistent, "num_workers": 1}
            options |= {"worker_init_fn": lambda _: time.sleep(0.3)}
            loader = data.DataLoader(Rows(4), collate_fn=lambda _: os.getpid(), **options)
            return len({pid for _ in range(3) for pid in loader}), *lines()

        return under_run(job)[0]

    starts, line = read(False)
    assert starts == 3 and line.endswith("set persistent_workers")
    starts, line = read(True)
    assert starts == 1 and "persistent_workers" not in line


class Photos(Rows):
    def __init__(self, folder, seconds):
        super().__init__(10, seconds=seconds)
        self.folder = folder

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return Image.open(self.folder / f"{index}.png").convert("RGB").tobytes()


def on_one_cpu(dataset, **options):
    def job(*_):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        loader = data.DataLoader(dataset(), num_workers=1, persistent_workers=True)
        for _ in range(3):
            list(loader), list(data.DataLoader(Rows(3)))
        return lines()

    [(line, others)] = under_run(job, **options)
    assert "0 results from the cache" in others
    return line, number_before("results? from the cache", line)


@pytest.mark.lengthy
def test_the_advice_of_a_cache(tmp_path):
    for index in range(10):
        Image.new("RGB", (300, 300), index).save(tmp_path / f"{index}.png")
    line, hits = on_one_cpu(lambda: Photos(tmp_path, stretched(0.03)))
    assert "use --cache SIZE" in line and "potluck.cache" in line and hits == 0
    line, hits = on_one_cpu(lambda: Photos(tmp_path, 0), cache="1GB")
    assert "--cache" not in line and hits == 20
    line, hits = on_one_cpu(lambda: potluck.cache(Photos(tmp_path, 0)))
    assert "--cache" not in line and hits == 20


def test_the_cache_counts_for_a_loader_without_workers():
    def job(*_):
        loader = data.DataLoader(cached := potluck.cache(list(range(10))))
        list(loader), list(loader), cached[0]
        return lines()[0]

    assert "with 10 results from the cache" in under_run(job)[0]
