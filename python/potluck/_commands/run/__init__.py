"""`potluck run`: an unchanged script, whose torch loaders read through Potluck.

The command turns into a plain `python script.py` by exec, so arguments, signals and the exit
status need no forwarding. It only adds `startup/` to PYTHONPATH and sets a few variables. Every
interpreter that the script starts inherits those, which is how further ranks get Potluck too.
"""

import argparse
import errno
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

from potluck._images import CACHE_VARIABLE
from potluck._native import parse_size
from potluck._support import values
from potluck.errors import InvalidArgument

# A smaller size has most likely lost its unit, and would empty the cache.
_LEAST_CACHE_BYTES = 1_000_000


class Options(NamedTuple):
    """The options that stand for arguments of the loader. The script gets each as a variable."""

    share: str | None
    order: str | None
    fingerprint: str | None
    window: str | None

    @classmethod
    def inherited(cls) -> "Options | None":
        """None in a process that does not run under the command."""
        if _variable("share") not in os.environ:
            return None
        return cls(*(os.environ.get(_variable(name)) or None for name in cls._fields))


def _variable(option: str) -> str:
    return f"POTLUCK_RUN_{option.upper()}"


def main(argv: list[str]) -> NoReturn:
    """Run the script that the arguments after `potluck run` name."""
    parser = _parser()
    options = parser.parse_args(argv)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name the script to run")
    try:
        _check(options)
    except InvalidArgument as error:
        parser.error(str(error))
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's options -E, -I and -S would keep Potluck out of the script")

    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    variables = {
        _variable("pid"): str(os.getpid()),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        **{_variable(name): getattr(options, name) or "" for name in Options._fields},
        CACHE_VARIABLE: f"{options.cache}B" if options.cache else "",
    }
    if options.module or not _is_program(command[0]):
        separator = "-m" if options.module else "--"
        command = [sys.executable, *_interpreter_options(), separator, *command]
    elif os.sep not in command[0] and os.path.isfile(command[0]):
        command[0] = os.path.join(os.curdir, command[0])
    try:
        os.execvpe(command[0], command, os.environ | variables)
    except OSError as error:
        if error.errno == errno.ENOEXEC:
            # The file has no `#!` line. A shell would run it as a shell script, so do the same.
            os.execvpe("sh", ["sh", *command], os.environ | variables)
        parser.error(f"cannot run {command[0]!r}: {error.strerror}")


def _check(options: argparse.Namespace) -> None:
    if options.share == "":
        raise InvalidArgument("--share needs a name")
    values.text("--share", options.share)
    values.text("--fingerprint", options.fingerprint)
    if options.window is not None:
        values.window("--window", options.window)
    without_share = {
        "order": "keeps every order",
        "fingerprint": "compares its dataset with no other",
        "window": "keeps no samples for others",
    }
    for name, what in without_share.items():
        if getattr(options, name) and not options.share:
            raise InvalidArgument(f"--{name} needs --share: a job that shares nothing {what}")


def _is_program(name: str) -> bool:
    """Whether to execute it directly. Otherwise Python gets it, and says if it is missing."""
    if not os.path.isfile(name):
        return bool(shutil.which(name)) and not os.path.exists(os.path.join(name, "__main__.py"))
    if name.lower().endswith((".py", ".pyc", ".pyz")):
        return False
    try:
        with open(name, "rb") as file:
            start = file.readline(256)
    except OSError:
        return os.access(name, os.X_OK)
    if start.startswith(b"#!") and b"python" in start:
        # An installed command's `#!` line names the Python that has its packages.
        return os.access(name, os.X_OK)
    return start.startswith(b"#!") or os.access(name, os.X_OK) or name.lower().endswith(".sh")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="potluck run",
        usage="%(prog)s [OPTION ...] SCRIPT [ARGUMENT ...]",
        description="Run an unchanged script with Potluck in place of torch's DataLoader.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--share",
        type=str.strip,
        metavar="NAME",
        help="jobs with this name and the same dataset pool their workers and samples",
    )
    add(
        "--order",
        type=lambda text: text.strip().lower(),
        choices=["any", "fixed"],
        help="fixed keeps every sampler's order, and any gives it up wherever the sampler allows "
        "(default: any for a shuffle, unless the script has set a seed)",
    )
    add(
        "--fingerprint",
        metavar="TEXT",
        help="your promise that all jobs with this text build the same datasets, in the same order",
    )
    add(
        "--window",
        metavar="SIZE",
        help="how much memory the samples that are kept for sharing may take, such as 4GiB",
    )
    add(
        "--cache",
        type=_size,
        metavar="SIZE",
        help="keep decoded images on disk for later epochs and jobs, up to a size such as 50GB",
    )
    add("-m", "--module", action="store_true", help="run SCRIPT as a module, as python -m does")
    add(
        "command",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT",
        help="a Python file, or any program such as torchrun or ./train.sh, and its arguments",
    )
    return parser


def _size(text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError:
        size = 0
    if not _LEAST_CACHE_BYTES <= size < 2**63:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is no size of 1MB or more, such as 50GB")
    return size


def _interpreter_options() -> list[str]:
    """The options that this Python was started with, such as the -u that torchrun passes."""
    options = sys.orig_argv[1 : -len(sys.argv)]
    if options and options[-1].startswith("-") and options[-1].endswith("m"):
        # This is the -m that named Potluck, which may be joined to others as in -um.
        options[-1] = options[-1].removesuffix("m")
    return [option for option in options if option not in ("-", "--")]
