"""The `potluck` command."""

import signal
import sys

from potluck import _native


def main() -> int:
    if sys.argv[1:2] == ["demo"]:
        from potluck._commands import demo

        return demo.main(sys.argv[2:])
    if sys.argv[1:2] == ["run"]:
        from potluck._commands import run

        run.main(sys.argv[2:])
    if sys.argv[1:2] == ["lend"]:
        from potluck._commands import lend

        return lend.main(sys.argv[2:])
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
