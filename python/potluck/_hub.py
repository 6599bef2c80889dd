"""The script that becomes a hub: it detaches itself and runs Rust. It imports no user code."""

import importlib.util
import os
import signal
import sys


def command() -> list[str]:
    """The command line that starts a hub, in a bare interpreter."""
    from potluck import _native

    return [sys.executable, "-I", "-S", __file__, _native.__file__]


def main() -> None:
    # By its path, because importing the package would import NumPy.
    spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
    assert spec is not None and spec.loader is not None
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    serve = native.serve_hub

    os.setsid()
    if os.fork():
        os._exit(0)
    os.chdir("/")
    os.dup2(1, 2)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    serve(sys.argv[2:])


if __name__ == "__main__":
    main()
