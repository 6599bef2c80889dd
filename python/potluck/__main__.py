"""The `potluck` command."""

import importlib
import signal
import sys

from potluck import _native

# These commands are written in Python, and parse their own options. The others are in potluck-cli.
_IN_PYTHON = ("demo", "lend", "run")


def main() -> int:
    if len(sys.argv) > 1 and sys.argv[1] in _IN_PYTHON:
        return int(importlib.import_module(f"potluck._commands.{sys.argv[1]}").main(sys.argv[2:]))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
