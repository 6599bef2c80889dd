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
from PIL import Image

from harness import potluck
from jobs.common import BATCH, SAMPLES, Numbers, pairs
from jobs.launch import TESTS, free_port, output_of, python, reports, torchrun
from potluck import DataLoader

pytestmark = pytest.mark.slow

RUN = "-m", "potluck", "run", "--share", "job"
PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
EVERY_INDEX = list(range(SAMPLES))


def indices(samples):
    return [index for index, _ in samples]


@contextlib.contextmanager
def neighbour():
    """A job that has read one pass. Only a loader that shares with it can have these samples."""
    options = {"num_workers": 1, "persistent_workers": True, "share": "job"}
    with DataLoader(Numbers(), 8, shuffle=True, **options) as loader:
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
    for name in ("shuffled", "pickled", "copied", "no workers", "accelerate"):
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

    torch.manual_seed(5)
    stock = torch.utils.data.DataLoader(EVERY_INDEX, SAMPLES, shuffle=True, num_workers=1)
    assert passes["seeded"] == [batch.tolist() for _ in range(2) for batch in stock]

    left_to_torch = {"makes its own": "own iterator", "refused": "IterDataPipe"}
    lines = dict.fromkeys(["shuffled", "pickled", "copied", "subclass"], "reads with order='any'")
    lines |= dict.fromkeys(
        ["generator", "sampler's generator"], "generator of its own.*--order any"
    )
    lines |= dict.fromkeys(
        ["sequential", "endless", "accelerate resumed"], "order='fixed'.*not one that Potluck may"
    )
    lines |= dict.fromkeys(["seeded", "accelerate"], "has seeded torch.*--order any")
    lines["accelerate unseeded"] = "order='fixed'.*Accelerate resumes"
    for name, entry in report.items():
        warnings = [text for text in entry["warnings"] if "runs on torch's class" in text]
        if name in left_to_torch:
            assert len(warnings) == 1 and left_to_torch[name] in warnings[0], name
            assert entry["log"] == [], name
        elif name == "changed":
            assert warnings == entry["log"] == [], name
        else:
            [line] = entry["log"]
            assert re.search(lines.get(name, "has no workers"), line) and warnings == [], name


LOSSES = """
import random, torch
from torch.utils import data

class Images(data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.rand(6, 6, 3).permute(2, 0, 1) * random.random(), index % 2

def collate(samples):
    images, labels = data.default_collate(samples)
    return images.contiguous(memory_format=torch.channels_last), labels

if __name__ == "__main__":
    torch.manual_seed(0), random.seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(), nn.Flatten(), nn.Linear(128, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for options in {}, {"num_workers": 2}, {"num_workers": 2, "collate_fn": collate}:
        loader = data.DataLoader(Images(), 4, shuffle=True, **options)
        for images, labels in [*loader, *loader]:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            print(loss.item().hex())
    print(type(iter(loader)).__module__.partition(".")[0])
"""


def test_without_share_the_losses_are_those_of_plain_python(script):
    script(LOSSES)
    with python("train.py") as plain, python(*RUN[:3], "train.py") as ours:
        expected, seen = output_of(plain).split(), output_of(ours).split()
    assert (expected.pop(), seen.pop()) == ("torch", "potluck")
    assert seen == expected and len(seen) == 36


EDITS = """
import copy, torch
from torch.utils.data import DataLoader

def show(loader):
    print([batch.tolist() for batch in loader])

torch.manual_seed(0)
loader = DataLoader(range(6), 2, shuffle=True, num_workers=1, persistent_workers=True)
show(loader)
twin = copy.copy(loader)
vars(twin).update(dataset=range(10, 16), persistent_workers=False)
show(twin), show(loader)
twin.batch_sampler.batch_size, twin.num_workers = 3, 0
show(twin)
twin.num_workers, twin.collate_fn = 2, lambda samples: -torch.tensor(samples)
vars(twin)["dataset"] = range(20, 26)
show(twin), show(loader)
"""


def test_a_loader_that_is_copied_and_edited_reads_as_under_plain_python(script, capfd):
    script(EDITS)
    with python("train.py") as plain, python(*RUN[:3], "train.py") as ours:
        assert output_of(ours) == output_of(plain)
    assert "runs on torch's class" not in capfd.readouterr().err


def test_a_pickled_loader_needs_no_potluck(script):
    script(
        "import pickle\n"
        "from torch.utils.data import DataLoader\n"
        "loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=True)\n"
        "list(loader), pickle.dump(loader, open('loader', 'wb'))"
    )
    with python(*RUN, "train.py") as process:
        output_of(process)
    load = "import sys, pickle; sys.modules['potluck'] = None; "
    with python("-c", load + "print(len(list(pickle.load(open('loader', 'rb')))))") as process:
        assert output_of(process) == "2\n"


def test_workers_that_are_threads_stay_with_torch(script, capfd):
    script(
        "import os, torch\n"
        "vars(torch.jit).setdefault('interface', lambda cls: cls)  # MONAI needs it.\n"
        "import monai.data\n"
        "dataset = monai.data.Dataset(range(2), lambda _: os.getpid())\n"
        "loader = monai.data.ThreadDataLoader(dataset, num_workers=1, use_thread_workers=True)\n"
        "print([int(pid) == os.getpid() for pid in loader])"
    )
    with python(*RUN, "train.py") as process:
        assert output_of(process) == "[True, True]\n"
    assert "its workers are threads" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["./train.sh", "train.sh", "bin/train"])
@pytest.mark.parametrize("first_line", ["#!/bin/sh\n", ""])
def test_any_program_can_be_started_by_its_path(script, tmp_path, name, first_line):
    script("import sys\nprint(sys.argv[1:], type(sys.meta_path[0]).__module__)")
    (program := tmp_path / name).parent.mkdir(exist_ok=True)
    program.write_text(f'{first_line}python train.py "$@"\n')
    program.chmod(0o755)
    with python(*RUN[:3], name, "a b", PATH=PATH) as process:
        assert output_of(process) == "['a b'] sitecustomize\n"


@pytest.mark.parametrize(("chosen", "options"), [(" Fixed", ""), ("any", "generator=Generator()")])
def test_the_order_can_be_chosen(script, capfd, chosen, options):
    script(
        "from torch import Generator, utils\n"
        f"print(len(list(utils.data.DataLoader(range(6), 1, True, num_workers=1, {options}))))"
    )
    with python(*RUN, "--order", chosen, "train.py") as process:
        assert output_of(process) == "6\n"
    assert f"order='{chosen.strip().lower()}'" in capfd.readouterr().err


def test_under_torchrun(tmp_path):
    command = *torchrun(), *RUN, "-m", "jobs.unedited_ddp", tmp_path
    with neighbour() as offered, python(*command) as process:
        output_of(process)
    first, second = reports(tmp_path, 2)
    for rank, report in enumerate((first, second)):
        assert indices(report["own shard"]) == list(
            torch.utils.data.DistributedSampler(EVERY_INDEX, 2, rank)
        )
    # Ranks that are seeded alike and read one shard, as under tensor parallelism, need one batch.
    assert first["same shard"] == second["same shard"] and first["no shard"] == second["no shard"]
    # Without a seed, each rank needs samples of its own, though the neighbour offers both the same.
    unseeded = [set(map(tuple, report["unseeded"])) for report in (first, second)]
    assert unseeded[0].isdisjoint(unseeded[1]) and offered <= unseeded[0] | unseeded[1]
    in_order = list(torch.utils.data.DistributedSampler(EVERY_INDEX, num_replicas=1, rank=0))
    assert indices(first["same shard"]) == indices(second["same shard"]) == in_order
    torch.manual_seed(5)
    [stock] = torch.utils.data.DataLoader(EVERY_INDEX, SAMPLES, shuffle=True, num_workers=1)
    assert indices(first["no shard"]) == indices(second["no shard"]) == stock.tolist()


def test_the_first_example_of_the_readme(script, tmp_path):
    page = (TESTS.parent / "README.md").read_text()
    code, *blocks = re.findall(r"^```\w+\n(.*?)^```", page, re.M | re.S)[:3]
    assert "potluck" not in code and blocks[0] == "potluck run train.py\n"
    script(code)
    (tmp_path / "photos/cats").mkdir(parents=True)
    for number in range(70):
        Image.new("RGB", (50, 40), number).save(tmp_path / f"photos/cats/{number}.jpg")
    commands = "".join(blocks)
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
    command = *RUN, "--order", "any", TESTS / "jobs/unedited_lightning.py", tmp_path, strategy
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
        (["--order", "any", "train.py"], "--order needs --share"),
        (["--share", " ", "train.py"], "--share needs a name"),
        (["--fingerprint", "v1", "train.py"], "--fingerprint needs --share"),
        (["--window", "1g", "train.py"], "--window needs --share"),
        (["--share", "job", "--fingerprint", " ", "train.py"], "--fingerprint must be a text"),
        (["--share", "job", "--window", "1,5 GiB", "train.py"], "--window must be a positive"),
        (["--share", "job", "--window", "0", "train.py"], "--window must be a positive"),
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
