"""Separately started trainers, and a view of their feeds from outside."""

import contextlib
import functools
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
import pytest

from preloader import ForkedProcess

SUPPORT = Path(__file__).parent
NOBODY = 65534
Rows = list[tuple[int, int]]
"""The `(index, copy)` pairs of one pass."""
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to be another user")

# A shell's background job ignores SIGINT, and so would every process that a test starts. A signal
# that has a handler goes back to its default action in those.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def require_namespaces(*options):
    """Skip the test unless `unshare` can make a user namespace with these further options."""
    if refusal := _unshare_refusal(options):
        pytest.skip(f"it needs user namespaces, which this system refuses: {refusal}")


@functools.cache
def _unshare_refusal(options):
    done = subprocess.run(["unshare", "-r", *options, "true"], capture_output=True, text=True)
    return done.returncode and (done.stderr.strip() or f"status {done.returncode}")


class TrainerError(Exception):
    pass


class Trainer:
    """A process with one loader over `samples.Samples`, in its own process group as from a shell.

    `dataset` holds the dataset's arguments, and `options` the loader's. The process is forked from
    `preloader.py`, and its batches are tensors. With `has_torch=False`, or behind a command
    `prefix`, it is a new interpreter that finds no torch, since importing that takes seconds.

    A method returns when the trainer has done it. One that ends in `_in_background` returns at
    once, and `answer` waits for its result.
    """

    def __init__(
        self,
        dataset: dict | None = None,
        prefix: Sequence = (),
        variables: dict[str, str] | None = None,
        *,
        has_torch: bool = True,
        namespaces: Sequence[str] = (),
        directory: Path | str = ".",
        **options,
    ):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        environment, directory = os.environ | (variables or {}), os.path.abspath(directory)
        if has_torch and not prefix:
            self.process = ForkedProcess(environment, directory, self._log, namespaces)
        else:
            assert not namespaces, "a new interpreter enters namespaces by a prefix"
            self.process = subprocess.Popen(
                [*prefix, sys.executable, SUPPORT / "puppet.py"],
                env=environment,
                cwd=directory,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                start_new_session=True,
            )
        self.pid = self.process.pid
        self._unanswered = 0
        self._send("make_loader", dataset or {}, options)

    def read(self, count: int = 1, pause: float = 0.0) -> None:
        """Read batches, going on into the next pass if need be, and pause after each."""
        self.read_in_background(count, pause).answer()

    def read_in_background(self, count: int = 1, pause: float = 0.0) -> "Trainer":
        return self._send("read", count, pause)

    def finish(self, total: int = 1, pause: float = 0.0) -> list[Rows]:
        """Read until `total` passes are complete, and return them."""
        return self.finish_in_background(total, pause).answer()

    def finish_in_background(self, total: int = 1, pause: float = 0.0) -> "Trainer":
        return self._send("finish", total, pause)

    def check_passes_in_background(self, report: Path) -> "Trainer":
        """Read and check pass after pass, until there is a file REPORT.stop.

        The time of each batch goes into `report`. The number of open descriptors after each pass
        goes into REPORT.fds.
        """
        return self._send("check_passes", report)

    def run_in_background(self, function: Callable, *arguments) -> "Trainer":
        """Call a function from a module of this folder, for a job that makes its own loaders."""
        return self._send("run", function, arguments)

    def passes(self) -> list[Rows]:
        """What `read` and `finish` have read so far."""
        return self._call("passes")

    def new_pass(self, keeps_batches: bool = False) -> Rows:
        """One whole pass from a new iterator, which `passes` leaves out."""
        return self._call("new_pass", keeps_batches)

    def widths(self, *, in_new_pass: bool) -> set[int]:
        """The widths of the payloads in a new pass, or else in the rest of the present one."""
        return self._call("widths", in_new_pass)

    def column_types(self) -> set[str]:
        """The full names of the types in the first batch of a new pass."""
        return self._call("column_types")

    def stats(self):
        return self._call("stats")

    def state_dict(self) -> dict:
        return self._call("state_dict")

    def load_state_dict(self, state: dict) -> None:
        self._call("load_state_dict", state)

    def set_width(self, width: int) -> None:
        """Change the dataset in the trainer's process, where running workers do not see it."""
        self._call("set_width", width)

    def seed_numpy(self, seed: int) -> None:
        self._call("seed_numpy", seed)

    def drop_loader(self) -> None:
        """Let go of the loader and its iterator, and close neither."""
        self._call("drop_loader")

    def begin_pass_with_quirk_in_background(self, quirk: str) -> "Trainer":
        """Give the trainer's workers a quirk (see `Samples`), and read a batch of a new pass."""
        return self._send("begin_pass_with_quirk", quirk)

    def run_child(self, *, reads: bool) -> int:
        """Fork a child that exits, perhaps after checking a pass. Returns its wait status."""
        return self._call("run_child", reads)

    def leave_child(self) -> int:
        """Fork a child that only sleeps, and return its process id."""
        return self._call("leave_child")

    def wrap_hubs(self, script: str) -> None:
        """Start every hub as `python -c SCRIPT`, with the real script as the first argument."""
        self._call("wrap_hubs", script)

    def answer(self):
        """Wait for every command that was sent, and return the result of the last."""
        value = None
        while self._unanswered:
            self._unanswered -= 1
            assert self.process.stdout.peek(1), f"the trainer died:\n{self.log()}"
            value, error = pickle.load(self.process.stdout)
            if error:
                raise TrainerError(error)
        return value

    def _send(self, name, *arguments):
        self._unanswered += 1
        self.process.stdin.write(pickle.dumps((name, arguments)))
        self.process.stdin.flush()
        return self

    def _call(self, name, *arguments):
        return self._send(name, *arguments).answer()

    def workers(self):
        """Under forkserver, they are the children of that server."""
        found = []
        with contextlib.suppress(psutil.Error):
            for child in filter(is_live, psutil.Process(self.pid).children()):
                with contextlib.suppress(psutil.Error):
                    command = " ".join(child.cmdline())
                    if "multiprocessing.resource_tracker" not in command:
                        is_server = "multiprocessing.forkserver" in command
                        found += child.children() if is_server else [child]
        return [process.pid for process in found if is_live(process)]

    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def quit(self):
        self.process.stdin.close()
        assert self.process.wait(30) == 0, self.log()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def discard(self):
        self.kill()
        for file in (self.process.stdin, self.process.stdout, self._log):
            with contextlib.suppress(OSError):
                file.close()


def is_live(process):
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def signal_if_there(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def stretched(seconds):
    """A time limit for Potluck that healthy work stays within, however busy the machine is.

    It is `seconds` on an idle machine, and longer by as much as this thread has to wait for a CPU.
    """
    began, cpu_began = time.monotonic(), time.thread_time()
    while time.thread_time() - cpu_began < 0.03:
        pass
    return seconds * round((time.monotonic() - began) / 0.03)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s: {condition.__code__}"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def as_nobody():
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


def potluck(*arguments):
    command = [sys.executable, "-m", "potluck", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def feeds():
    return json.loads(potluck("status", "--json"))["feeds"]


def descendants(directory=None):
    """Every live process whose `POTLUCK_DIR` is this one or in it, however it detached."""
    directory, found = directory or os.environ["POTLUCK_DIR"], []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            marked = process.environ().get("POTLUCK_DIR", "").startswith(directory)
            if marked and is_live(process) and process.pid != os.getpid():
                found.append(process)
    return found


def hubs():
    """The hubs' process ids, also of those that cannot answer."""
    found = []
    for process in descendants():
        with contextlib.suppress(psutil.Error):
            if any(word.endswith("hub_script.py") for word in process.cmdline()):
                found.append(process.pid)
    return found


def assert_nothing_left():
    """Shared memory has no name, so it is gone with the last process."""
    directory = Path(os.environ["POTLUCK_DIR"])
    wait_until(
        lambda: not descendants() and all(map(Path.is_dir, directory.rglob("*"))), seconds=10
    )
