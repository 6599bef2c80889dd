"""Runs an unedited torch script with and without `potluck run`, and compares the two."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from potluck._commands.demo.display import Progress, table
from potluck._commands.demo.errors import DemoError
from potluck._commands.demo.images import Example

_WAYS = {
    "python": [],
    "potluck run": ["-m", "potluck", "run"],
    "with --cache": ["-m", "potluck", "run", "--cache", "2GB"],
}


class _Epoch(NamedTuple):
    loss: float
    seconds: float


def compare_alone(examples: Iterable[Example], epochs: int, scratch: Path) -> None:
    if importlib.util.find_spec("torchvision") is None:
        print("\nTo see `potluck run train.py` too, run: pip install torchvision")
        return
    for number, (path, label) in enumerate(examples):
        link = scratch / "photos" / str(label) / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    shutil.copy(Path(__file__).with_name("train.py"), scratch)
    print("\nOne job: train.py is an ordinary torch script, with ImageNet's augmentations.")
    runs = [_run(title, epochs, scratch) for title in _WAYS]
    rows = [["train.py", *_WAYS]]
    for epoch in sorted({0, epochs - 1}):
        rows.append([f"loss, epoch {epoch + 1}", *(f"{run[epoch].loss:.9f}" for run in runs)])
        rows.append([f"time, epoch {epoch + 1}", *(f"{run[epoch].seconds:.2f} s" for run in runs)])
    print(f"\n{table(rows)}\n")
    if len({tuple(epoch.loss for epoch in run) for run in runs}) > 1:
        raise DemoError("the losses differ, which is a fault in Potluck")
    plain, native, cached = (run[-1].seconds for run in runs)
    print(
        f"`potluck run train.py` gave the same losses. Its last epoch ran {plain / native:.1f} "
        f"times as fast,\nand {plain / cached:.1f} times with `--cache`."
    )


def _run(title: str, epochs: int, scratch: Path) -> list[_Epoch]:
    # torch's loader puts a socket in TMPDIR, and hangs if that makes a path of over 107 bytes.
    folders = {"POTLUCK_CACHE_DIR": str(scratch / "cache"), "TMPDIR": "/proc/self/cwd"}
    with (
        Progress(title, epochs) as progress,
        tempfile.TemporaryFile("w+") as log,
        # It gets its own session, so that Ctrl-C reaches only the demo, which then cleans up.
        subprocess.Popen(
            [sys.executable, *_WAYS[title], "train.py", "photos", str(epochs)],
            cwd=scratch,
            env=os.environ | folders,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        done = []
        try:
            for line in process.stdout or ():
                done.append(_Epoch(*map(float, line.split())))
                progress.advance()
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
        if status := process.wait():
            log.seek(0)
            raise DemoError(f"train.py ended with status {status}\n{log.read()}".rstrip())
    return done
