"""Separately started trainers, and a view of their feeds from outside."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

SUPPORT = Path(__file__).parent
NOBODY = 65534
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
    """A `puppet.py` process, in a process group of its own as a shell would start it."""

    def __init__(self, dataset=None, prefix=(), variables=None, **options):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, sys.executable, SUPPORT / "puppet.py"],
            env=os.environ | (variables or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,
        )
        self.pid = self.process.pid
        self._unanswered = 0
        self.send(f"make({dataset or {}!r}, **{options!r})")

    def send(self, line):
        self._unanswered += 1
        print(line, file=self.process.stdin, flush=True)
        return self

    def answer(self):
        """Wait for everything that was sent, and return the last value."""
        value = None
        while self._unanswered:
            self._unanswered -= 1
            line = self.process.stdout.readline()
            assert line, f"the trainer died:\n{self.log()}"
            answer = json.loads(line)
            if "error" in answer:
                raise TrainerError(answer["error"])
            value = answer["value"]
        return value

    def call(self, line):
        return self.send(line).answer()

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
