"""Starts trainers by forking them from one process that has imported torch already.

Importing torch takes two seconds, and the tests start hundreds of trainers. A forked trainer gets
its own session, standard streams, environment, working directory and random seeds. It imports
Potluck itself and ends as any script does. It differs from a separately started process in that it
has the same string hashes and library addresses as its siblings.
"""

import contextlib
import ctypes
import functools
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import time

MAX_MESSAGE_BYTES = 1 << 20
MAX_PATH_BYTES = 4096


class ForkedProcess:
    """A trainer's process, with the parts of `subprocess.Popen` that the tests use.

    `namespaces` are paths such as /proc/123/ns/net, which the process enters in that order.
    """

    def __init__(self, environment, directory, stderr, namespaces=()):
        (input_end, to_input), (from_output, output_end) = os.pipe(), os.pipe()
        setup = {"environment": environment, "directory": directory, "namespaces": namespaces}
        self.pid = _ask({"fork": setup}, [input_end, output_end, stderr.fileno()])
        os.close(input_end)
        os.close(output_end)
        self.stdin, self.stdout = os.fdopen(to_input, "wb"), os.fdopen(from_output, "rb")
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask({"poll": self.pid})
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("a trainer", timeout)
            time.sleep(0.005)
        return self.returncode

    def kill(self):
        # Only `poll` reaps the process, so its id cannot have gone to another.
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def _ask(request, descriptors=()):
    connection, _ = _preloader()
    socket.send_fds(connection, [json.dumps(request).encode()], descriptors)
    answer = connection.recv(MAX_MESSAGE_BYTES)
    assert answer, "the process that forks the trainers has died"
    return json.loads(answer)


@functools.cache
def _preloader():
    """The connection to the preloader, and its process, which ends when the connection does."""
    near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with far:
        process = subprocess.Popen(
            [sys.executable, __file__, str(far.fileno())],
            # `_set_environment` needs this room.
            env=os.environ | {"POTLUCK_DIR": "-" * MAX_PATH_BYTES},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[far.fileno()],
            start_new_session=True,
        )
    return near, process


def _serve(connection):
    """Answers requests. It returns only in a forked process, with what that one must set up."""
    while True:
        message, descriptors, _, _ = socket.recv_fds(connection, MAX_MESSAGE_BYTES, 3)
        if not message:
            os._exit(0)
        request = json.loads(message)
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif (answer := os.fork()) == 0:
            return descriptors, request["fork"]
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(BrokenPipeError):
            connection.send(json.dumps(answer).encode())


def _become_separate(streams, environment, directory, namespaces):
    os.setsid()
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    _set_environment(environment)
    for file in [open(path) for path in namespaces]:  # noqa: SIM115
        with file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
                raise OSError(ctypes.get_errno(), "cannot enter", file.name)
    os.chdir(directory)


def _set_environment(environment):
    # The tests find their processes by the POTLUCK_DIR in /proc/PID/environ. That file shows the
    # memory that the environment had at first, so the value is also written there.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    value = os.fsencode(environment.get("POTLUCK_DIR", ""))[:MAX_PATH_BYTES] + b"\0"
    ctypes.memmove(getenv(b"POTLUCK_DIR"), value, len(value))
    os.environ.clear()
    os.environ.update(environment)


def main():
    import numpy as np
    import torch

    # A collection would make each trainer copy the pages of all the objects that exist by now.
    gc.freeze()
    with socket.socket(fileno=int(sys.argv.pop())) as connection:
        streams, setup = _serve(connection)
    _become_separate(streams, **setup)
    # Python seeds `random` anew after a fork, but NumPy and torch keep their states.
    np.random.seed()
    torch.default_generator.seed()

    # Once Python has shut down, leave without running the destructors of torch's libraries.
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)

    import puppet

    puppet.main()


if __name__ == "__main__":
    main()
