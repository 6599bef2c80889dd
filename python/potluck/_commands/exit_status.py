"""Runs torchrun, which exits with 1 whatever happened, and ends as the script did instead.

python -m potluck._commands.exit_status torch.distributed.run ARGUMENTS
"""

import contextlib
import os
import runpy
import signal
import sys


def main() -> int:
    try:
        from torch.distributed.elastic.multiprocessing.api import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    except ImportError as error:
        sys.exit(f"potluck: launch needs torch on the hosts that train: {error}")

    del sys.argv[0]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except ChildFailedError as error:
        print(error, file=sys.stderr)
        status = error.get_first_failure()[1].exitcode
        return status if status > 0 else 128 - status
    except SignalException as error:
        return _die_of(error.sigval)
    return 0


def _die_of(number: signal.Signals) -> int:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    # The kernel ignores that signal in the first process of a container, which exits here instead.
    return 128 + number


if __name__ == "__main__":
    sys.exit(main())
