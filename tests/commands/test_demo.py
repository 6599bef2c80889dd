"""`potluck demo`, run as a user runs it."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "potluck", "demo"]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The demo's temporary folder, whose name also marks its processes' environment."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("DEMO_MARK", str(folder))
    return folder


def leftovers(scratch):
    found = list(scratch.glob("potluck-demo-*"))
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"DEMO_MARK={scratch}\0".encode() in environment.read_bytes():
                found.append(environment.parent)
    return found


def demo(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


def figures(output, label):
    """The first two figures of each table row that starts with `label`."""
    rows = [line.split("|")[2:4] for line in output.splitlines() if line.startswith(f"| {label}")]
    return [[float(cell.strip(" %").replace(",", "")) for cell in row] for row in rows]


def test_one_job_keeps_its_losses_and_a_shared_sweep_decodes_less(scratch):
    result = demo("--images", 320, "--trainers", 3, "--epochs", 3)
    assert (result.returncode, result.stderr) == (0, "")
    [[separate, shared]] = figures(result.stdout, "images decoded")
    assert separate >= 3 * 3 * 256
    assert shared < separate * 0.6
    assert min(figures(result.stdout, "accuracy")[0]) > 50
    assert min(figures(result.stdout, "CPU seconds")[0]) > 0
    opening = result.stdout.partition("A sweep")[0]
    [[first, same_first], [last, same_last]] = figures(opening, "loss")
    assert first == same_first > last == same_last and "gave the same losses" in opening
    assert "\x1b" not in result.stdout
    assert leftovers(scratch) == []


def test_an_untidy_folder_of_ones_own(tmp_path):
    for name, mode, colour, extension in [("dark", "L", 10, "JPG"), ("red", "RGBA", "red", "png")]:
        (tmp_path / name).mkdir()
        for index in range(10):
            Image.new(mode, (1 + 9 * index, 30), colour).save(
                tmp_path / name / f"{index}.{extension}"
            )
    (tmp_path / "empty").mkdir()
    for stray in ("README", "dark/notes.txt", "dark/._0.JPG", "red/broken.jpg"):
        (tmp_path / stray).write_text("not an image")
    result = demo("--data", tmp_path, "--trainers", 2)
    assert result.returncode == 0, result.stderr
    assert "Skipping 1 " in result.stdout
    assert "Classes: 2. Images: 16 to train on, 4 to test." in result.stdout
    assert figures(result.stdout, "accuracy")[0] == [100, 100]


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ([], "is not a folder"),
        (["a.jpg", "b.jpg"], "at least two subfolders"),
        (["cats/a.jpg", "dogs/a.txt"], "at least two subfolders"),
        (["cats/a.jpg", "dogs/a.jpg"], "readable images"),
    ],
)
def test_a_bad_folder_gets_one_line(tmp_path, files, complaint):
    for name in files:
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).touch()
    result = demo("--data", tmp_path / "data")
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert complaint in line


@pytest.mark.parametrize(("module", "package"), [("PIL", "Pillow"), ("torchvision",) * 2])
def test_a_missing_package_gets_its_pip_command(module, package):
    code = f"import sys; sys.modules[{module!r}] = None"
    code += "; from potluck._commands.demo import main; exit(main([]))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == f"potluck demo: {package} is missing; run: pip install {package}\n"


@pytest.mark.parametrize("stage", ["python", "shared loader"])
def test_ctrl_c_leaves_nothing(scratch, stage):
    with subprocess.Popen(
        [*COMMAND, "--images", "40", "--trainers", "2", "--epochs", "25"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        next(line for line in process.stdout if line.startswith(stage))
        assert leftovers(scratch)
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate()
    assert (process.returncode, errors) == (130, "potluck demo: interrupted\n")
    assert leftovers(scratch) == []
