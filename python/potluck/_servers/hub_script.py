"""The script that becomes a hub: it detaches itself, and then runs the server, which is Rust."""

import faulthandler
import importlib.util
import os
import signal
import sys
from types import ModuleType


def command() -> list[str]:
    """The command line that starts a hub, in a bare interpreter."""
    from potluck import _native

    return [sys.executable, "-I", "-S", __file__, _native.__file__]


def _load(name: str, path: str) -> ModuleType:
    """Loads a module by its path, because importing the package would import NumPy."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main() -> None:
    serve = _load("_native", sys.argv[1]).serve_hub
    daemon = _load("_daemon", os.path.join(os.path.dirname(__file__), "daemon.py"))
    daemon.detach(keeps_stderr=True)
    faulthandler.enable()
    os.chdir("/")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    serve(sys.argv[2:])


if __name__ == "__main__":
    main()
