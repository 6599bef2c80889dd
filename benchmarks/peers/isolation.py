"""Confines the benchmark, because the peers' servers listen on every interface."""

import fcntl
import os
import socket
import struct
import sys

_CONFINED = "POTLUCK_BENCH_CONFINED"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def confine():
    """Start this command again with loopback as its only network. Its processes end with it."""
    if not os.environ.pop(_CONFINED, None):
        os.environ[_CONFINED] = "1"
        unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        unshare += ["--map-root-user"] if os.geteuid() else []
        os.execvp("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]])
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
