"""`potluck run`, on the scripts in jobs/ that know nothing of Potluck."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import pytest
import torch

from harness import potluck
from jobs.common import BATCH, SAMPLES, Numbers, pairs
from jobs.launch import TESTS, free_port, output_of, python, reports, torchrun
from potluck import DataLoader

RUN = "-m", "potluck", "run", "--share", "job"
PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
EVERY_INDEX = list(range(SAMPLES))


def indices(samples):
    return [index for index, _ in samples]


@contextlib.contextmanager
def neighbour():
    """A job that has read one pass. Only a loader that shares with it can have these samples."""
    with DataLoader(Numbers(), 8, shuffle=True, num_workers=1, share="job") as loader:
        yield {pair for batch in loader for pair in pairs(batch)}


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return (tmp_path / "train.py").write_text


def test_every_kind_of_loader(tmp_path):
    with neighbour() as offered, python(*RUN, TESTS / "jobs/unedited.py", tmp_path) as process:
        output_of(process)
    [report] = reports(tmp_path, 1)
    passes = {name: list(map(indices, entry["passes"])) for name, entry in report.items()}

    assert set(map(tuple, report["shuffled"]["passes"][0])) == offered
    for name in ("shuffled", "pickled", "copied", "accelerate"):
        assert list(map(sorted, passes[name])) == [EVERY_INDEX] * 2, name
    for name in ("sequential", "unbatched", "stream", "endless", "never calls super", "refused"):
        assert passes[name] == [EVERY_INDEX] * 2, name
    assert passes["changed"] == [[], []]
    assert sorted(passes["subclass"][0]) == [index * 2 for index in EVERY_INDEX]
    assert passes["own iterator"][0] == [index + 1 for index in EVERY_INDEX]
    assert passes["accelerate resumed"][0] == passes["accelerate"][0][2 * BATCH :]
    generator = torch.Generator().manual_seed(5)
    stock = torch.utils.data.DataLoader(EVERY_INDEX, SAMPLES, shuffle=True, generator=generator)
    assert passes["generator"] == [batch.tolist() for _ in range(2) for batch in stock]

    left_to_torch = {"own iterator": "own iterator", "never calls super": "own iterator"}
    left_to_torch["refused"] = "IterDataPipe"
    for name, entry in report.items():
        warnings = [text for text in entry["warnings"] if "runs on torch's class" in text]
        if name in left_to_torch:
            assert len(warnings) == 1 and left_to_torch[name] in warnings[0], name
            assert entry["log"] == [], name
        elif name == "changed":
            assert warnings == entry["log"] == []
        else:
            order = "any" if name in ("shuffled", "pickled", "copied", "subclass") else "fixed"
            assert len(entry["log"]) == 1 and f"order='{order}'" in entry["log"][0], name
            assert warnings == [], name


@pytest.mark.parametrize(("chosen", "options"), [(" Fixed", ""), ("any", "generator=Generator()")])
def test_the_order_can_be_chosen(script, capfd, chosen, options):
    script(
        "from torch import Generator, utils\n"
        f"print(len(list(utils.data.DataLoader(range(6), shuffle=True, {options}))))"
    )
    with python(*RUN, "--order", chosen, "train.py") as process:
        assert output_of(process) == "6\n"
    assert f"order='{chosen.strip().lower()}', because --order" in capfd.readouterr().err


def test_under_torchrun(tmp_path):
    command = *torchrun(), *RUN, "-m", "jobs.unedited_ddp", tmp_path
    with neighbour() as offered, python(*command) as process:
        output_of(process)
    first, second = reports(tmp_path, 2)
    assert sorted(map(tuple, first["own shard"] + second["own shard"])) == sorted(offered)
    in_order = list(torch.utils.data.DistributedSampler(EVERY_INDEX, num_replicas=1, rank=0))
    assert indices(first["same shard"]) == indices(second["same shard"]) == in_order
    torch.manual_seed(5)
    [stock] = torch.utils.data.DataLoader(EVERY_INDEX, SAMPLES, shuffle=True)
    assert indices(first["no shard"]) == indices(second["no shard"]) == stock.tolist()


def test_the_first_example_of_the_readme(script):
    page = (TESTS.parent / "README.md").read_text()
    code, commands = re.findall(r"^```\w+\n(.*?)^```", page, re.M | re.S)[:2]
    assert "potluck" not in code
    script(code)
    environment = os.environ | {"PATH": PATH}
    done = subprocess.run(["sh", "-c", commands], env=environment, capture_output=True, text=True)
    assert done.stderr.count("reads with order='any'") == 2, done.stderr
    assert "Traceback" not in done.stderr and "Warning" not in done.stderr, done.stderr


def test_a_program_on_the_path_can_stand_for_the_script(script):
    script("import os, sys\nprint(sys.argv, type(sys.meta_path[0]).__module__)")
    with python(*RUN, "python", "-u", "train.py", "-x", PATH=PATH) as process:
        assert output_of(process) == "['train.py', '-x'] sitecustomize\n"


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_the_ranks_that_lightning_starts(tmp_path, strategy):
    command = *RUN, TESTS / "jobs/unedited_lightning.py", tmp_path, strategy
    with neighbour() as offered, python(*command, MASTER_PORT=free_port()) as process:
        output_of(process)
    first, second = reports(tmp_path, 2)
    assert sorted(map(tuple, first + second)) == sorted(offered)


@pytest.mark.parametrize("target", [["train.py"], ["--", "train.py"], ["-m", "train"]], ids=str)
@pytest.mark.parametrize("flags", [[], ["-u", "-X", "utf8"]], ids=str)
def test_the_script_sees_what_plain_python_shows_it(script, target, flags):
    script(
        "import json, sys\n"
        "heavy = sorted({'numpy', 'torch', 'potluck'} & set(sys.modules))\n"
        "options = sys.stdout.write_through, sys.flags.utf8_mode\n"
        "print(json.dumps([__name__, sys.argv, sys.path, heavy, options]))\n"
        "sys.exit(7)"
    )
    arguments = [*target, "--share", "a b", "-m", "--", "--help", "", "$(id)", "--or"]
    seen = []
    for launcher in ((), RUN):
        with python(*flags, *launcher, *arguments) as process:
            seen.append(json.loads(process.communicate()[0]))
        assert process.returncode == 7
    assert seen[0] == seen[1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_script(script, number):
    script("import os, sys\nprint(os.getpid(), flush=True)\nwhile True: os.sched_yield()")
    with python(*RUN, "train.py") as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        assert process.wait(30) == -number


def test_the_installations_own_sitecustomize_still_runs(script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("answer = 42")
    script("import sys\nprint(sys.modules['sitecustomize'].answer)")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))
    with python(*RUN, "train.py", PYTHONPATH=paths) as process:
        assert output_of(process) == "42\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["train.py"], "required: --share"),
        (["--share", " ", "train.py"], "--share needs a name"),
        (["--share", "job"], "name the script"),
        (["--share", "job", "--order", "latest", "train.py"], "invalid choice"),
        (["--share", "job", "missing.py"], "missing.py"),
    ],
)
def test_mistakes(arguments, complaint):
    command = [sys.executable, "-m", "potluck", "run", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and complaint in done.stderr


def test_help_lists_the_command():
    assert "Run an unchanged script" in potluck("--help")
