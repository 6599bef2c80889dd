"""`potluck demo`: one job with and without `potluck run`, and then a sweep that shares."""

import argparse
import importlib.util
import signal
import sys
from pathlib import Path

from potluck.errors import Internal, PotluckError


def main(argv: list[str]) -> int:
    """Run the demo with the arguments that follow `potluck demo`, and return the exit status."""
    options = _parser().parse_args(argv)
    for request in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(request, lambda number, _: sys.exit(128 + number))
    try:
        _require("PIL", "Pillow")
        _require("torchvision", "torchvision")
        if options.data is None:
            _require("skimage", "scikit-image")
        from potluck._commands.demo.comparisons import compare  # This imports Pillow.

        compare(options.data, options.images, options.trainers, options.epochs)
    except (PotluckError, OSError) as error:
        print(f"potluck demo: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("potluck demo: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="potluck demo",
        description="Train a small classifier on JPEGs, with plain Python and with `potluck run`. "
        "Then train a sweep of them, with a loader each and with a shared one.",
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="FOLDER",
        help="your images, in one subfolder per class (default: cut from scikit-image's photos)",
    )
    for flag, default, meaning in [
        ("--images", 1000, "use at most this many images"),
        ("--trainers", 6, "jobs in the sweep, one per learning rate"),
        ("--epochs", 3, "epochs of each job"),
    ]:
        parser.add_argument(
            flag,
            type=_positive,
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _require(module: str, package: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise Internal(f"{package} is missing; run: pip install {package}")
