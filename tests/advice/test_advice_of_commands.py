"""The advice of `potluck doctor`, `status`, `cluster` and `launch`, and under `potluck run`."""

import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from advice_tools import MANY_HITS, Told, loader, sweep
from torch.utils import data

from doctor import being_read, doctor_says
from forked import in_step, together
from harness import SUPPORT, feeds, hubs, potluck, require_namespaces, wait_until
from potluck import DataLoader, cache
from samples import Samples, calls

pytestmark = pytest.mark.lengthy


def comparisons(make_loaders, jobs, command=("status",)):
    def job(number, meet):
        loaders = make_loaders(number)
        with Told() as told:
            for made in loaders:
                in_step(made, meet)
        report = " ".join(potluck(*command).split()) if number == 0 else ""
        meet()
        return report.split("It does not share with ")[1:], told.text

    return together(job, jobs)[0]


def training_and_validation(width=16):
    return loader(Samples(width=width)), loader(Samples(80, width), shuffle=False)


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_job_is_not_compared_with_itself(jobs):
    def make_loaders(number):
        return *training_and_validation(), loader(share="another name")

    assert comparisons(make_loaders, jobs, ("doctor", "--seconds", "1"))[0] == []


def test_each_loader_is_compared_with_its_like_in_the_other_job():
    found, told = comparisons(lambda n: training_and_validation(16 + n), 2)
    assert len(found) == 4 and all("dataset.width" in text for text in found)
    assert "dataset.width" in told and "order=:" not in told


def test_jobs_that_differ_only_in_their_names():
    found, _ = comparisons(lambda n: [loader(share=f"name {n}")], 2)
    assert "Give both jobs one name, with share= or `potluck run --share`" in found[0]
    assert sweep(lambda n: loader(share="name"), passes=1)[0] > MANY_HITS


class Stream(data.IterableDataset):
    def __iter__(self):
        return itertools.count()


class Connected(Stream):
    def __init__(self):
        self.client = socket.socket()


def test_doctor_offers_sharing_only_where_it_would_work():
    with being_read(DataLoader(Samples(10**5), num_workers=1)):
        doctor_says("With share= or `potluck run --share`, each further job")
    assert sweep(lambda n: loader(), passes=1)[0] > MANY_HITS
    with being_read(DataLoader(Stream(), num_workers=1)):
        doctor_says("With share= or `potluck run --share`, each further job")
    with Told(), being_read(DataLoader(Connected(), num_workers=1, share="s")):
        report = doctor_says("nput-bound")
    assert "Loader that cannot share" in report and "With share=" not in report


def test_doctor_does_not_say_that_threads_share():
    with Told(), being_read(*(loader(Samples(10**5)) for _ in range(2))):
        report = doctor_says("run each trial in a process of its own")
    assert "Sharing saves" not in report and "window" not in report


@pytest.mark.parametrize("window", ["16KiB", "64MiB"])
def test_doctor_on_jobs_that_are_more_than_a_window_apart(start, window):
    ahead, behind = (start({"length": 10**5}, seed=1, window=window) for _ in range(2))
    ahead.read(), behind.read(), ahead.read(200)
    if window == "64MiB":
        behind.read(100)
        assert behind.stats().hits > 600
        return
    for trainer in (ahead, behind):
        trainer.read_in_background(10**9, 0.02)
    doctor_says("give every job a larger window= (`potluck run --window`)")
    assert feeds()[0]["hits"] < 600


def test_doctor_on_steps_that_are_longer_than_it_watches(start):
    start({"length": 10**5}).read_in_background(10**9, 2.5)
    doctor_says("Longer --seconds may catch one")
    wait_until(lambda: "nput-bound" in potluck("doctor", "--seconds", "3"))


class Plain:
    def __init__(self, log):
        self.log = str(log)

    def __len__(self):
        return 200

    def __getitem__(self, index):
        with open(self.log, "ab") as file:
            file.write(b".")
        return index


def test_doctor_on_a_dataset_that_repeats(tmp_path):
    def calls_of_four_passes(dataset):
        (tmp_path / "calls").write_bytes(b"")
        with loader(dataset) as made:
            for _ in range(4):
                list(made)
        return calls(tmp_path)

    dataset = Plain(tmp_path / "calls")
    with loader(dataset) as made:
        next(iter(made))
        doctor_says("potluck.cache(dataset) would do it once")
    assert calls_of_four_passes(dataset) >= 800 > 2 * calls_of_four_passes(cache(dataset))


def command(*arguments, prefix=(), **variables):
    """The command, outside whatever cluster the tests run in."""
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    line = [*prefix, sys.executable, "-m", "potluck", *arguments]
    return subprocess.run(line, env=kept | variables, capture_output=True, text=True)


def tf_config(task_type):
    cluster, task = {"worker": ["a:1", "b:1"], "ps": ["c:1"]}, {"type": task_type, "index": 0}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}


@pytest.mark.parametrize("task_type", ["Worker", "workers", "chief", ""])
def test_a_task_type_that_names_no_job(task_type):
    failed = command("cluster", **tf_config(task_type))
    assert failed.returncode == 1 and f'type "{task_type}" names no job' in failed.stderr
    assert 'Change it to one of "ps", "worker", or to "evaluator"' in failed.stderr


def test_the_task_types_that_are_advised():
    assert "leader, this host" in command("cluster", **tf_config("worker")).stdout
    assert "This host is not among them" in command("cluster", **tf_config("evaluator")).stdout


@pytest.mark.parametrize(
    ("pod", "size"),
    [("job-0", {"POTLUCK_NUM_HOSTS": "2"}), ("set-job-0-0", {"POTLUCK_JOBSET_JOBS": "job=1x2"})],
)
def test_a_pod_that_does_not_know_the_size_of_its_job(pod, size):
    require_namespaces("-ru")
    named = ["unshare", "-ru", "sh", "-c", 'hostname "$0" && exec "$@"', pod]
    options = {"prefix": named, "JOB_COMPLETION_INDEX": "0"}
    assert next(iter(size)) in command("cluster", **options).stderr
    assert "leader, this host" in command("cluster", **options, **size).stdout


SLURM = {"SLURM_STEP_NODELIST": "n[1-2]", "SLURM_NODEID": "0"}
TOKEN = {"POTLUCK_TOKEN": "0123456789abcdef" * 2}


@pytest.mark.parametrize(
    ("advice", "before", "after"),
    [
        ("set POTLUCK_TOKEN", ("--endpoint auto", SLURM), ("--endpoint auto", SLURM | TOKEN)),
        (
            "with --lend MODULE:FUNCTION",
            ("--train-hosts 1", SLURM | TOKEN),
            ("--train-hosts 1 --lend data:build", SLURM | TOKEN),
        ),
        ("or change --train-hosts", ("--train-hosts 1", SLURM), ("--train-hosts 2", SLURM)),
        (
            "(srun --ntasks-per-node=1), and pass --nproc-per-node",
            ("", SLURM | {"SLURM_STEP_TASKS_PER_NODE": "2(x2)"}),
            ("--nproc-per-node 2", SLURM | {"SLURM_STEP_TASKS_PER_NODE": "1(x2)"}),
        ),
    ],
)
def test_launch(advice, before, after):
    failed, done = (
        command("launch", "--dry-run", *options.split(), "train.py", **variables)
        for options, variables in (before, after)
    )
    assert advice in failed.stderr and done.returncode == 0 and "train.py" in done.stdout


UNEDITED = """
import json, socket, torch
from advice_tools import Told
from forked import in_step, together
from samples import Samples, rows_of

def sweep(dataset):
    def job(number, meet):
        generator = torch.Generator().manual_seed(number)
        loader = torch.utils.data.DataLoader(dataset, 8, True, num_workers=1, generator=generator)
        with Told() as told:
            batches = in_step(loader, meet) + in_step(loader, meet)
        return {row for batch in batches for row in rows_of(batch)}, told.text

    (rows, told), (other_rows, other_told) = together(job)
    return len(rows & other_rows), told + other_told

connected = Samples()
connected.client = socket.socket()
print(json.dumps([sweep(Samples()), sweep(connected)]))
"""


@pytest.mark.slow
def test_a_script_under_potluck_run_is_told_options(tmp_path, monkeypatch):
    def run(*options):
        return json.loads(potluck("run", "--share", "s", *options, tmp_path / "train.py"))

    (tmp_path / "train.py").write_text(UNEDITED)
    folders = [Path(__file__).parent, Path(__file__).parents[1] / "support"]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)), prepend=os.pathsep)
    (hits, told), (opaque_hits, opaque_told) = run()
    assert hits < MANY_HITS and "`potluck run --order any`" in told
    assert opaque_hits == 0 and "`potluck run --fingerprint`" in opaque_told
    assert all(hits > MANY_HITS for hits, _ in run("--order", "any", "--fingerprint", "v1"))


WITH_SIZES = """
import glob, resource, numpy, torch
from PIL import Image, ImageFile
from samples import Samples

class Photos(list):
    def __getitem__(self, index):
        return numpy.array(Image.open(super().__getitem__(index)).convert("RGB"))

photos = torch.utils.data.DataLoader(Photos(glob.glob("*.jpg")))
list(photos)
ImageFile.ImageFile.load_end = lambda image: print("decoded again")
list(photos)

resource.setrlimit(resource.RLIMIT_FSIZE, (48 << 20, 48 << 20))
print(len(list(torch.utils.data.DataLoader(Samples(400, 1 << 15), 8, num_workers=1))), "batches")
"""


@pytest.mark.slow
def test_the_sizes_of_the_window_and_the_cache_under_potluck_run(tmp_path, monkeypatch):
    from PIL import Image

    def run(*options):
        line = [sys.executable, "-m", "potluck", "run", "--share", "s", *options, "train.py"]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)

    for number in range(40):
        Image.new("RGB", (200, 200), 6 * number).save(tmp_path / f"{number}.jpg")
    (tmp_path / "train.py").write_text(WITH_SIZES)
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=os.pathsep)
    before = run("--cache", "2MB")
    assert "`potluck run --cache`" in before.stderr and before.stdout.count("decoded again") > 20
    assert "Lower window= (`potluck run --window`)" in before.stderr and before.returncode
    wait_until(lambda: not hubs())
    after = run("--cache", "1GB", "--window", "4MiB")
    assert after.stdout.count("decoded again") < 4 and "50 batches" in after.stdout, after.stderr
