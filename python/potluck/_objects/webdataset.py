"""What counts of the stages of a WebDataset pipeline.

`WebDataset(urls, shardshuffle=False)` draws a seed all the same, and gives it to a shuffle with no
buffer. That seed differs between jobs, and changes no sample.
"""

import sys
from typing import Any

from potluck._objects.traversal import Parts

_SHUFFLE_ARGUMENTS = "bufsize", "initial", "rng", "seed"


def _shuffle_arguments(stage: Any) -> dict[str, Any] | None:
    if stage.f is not sys.modules["webdataset.filters"]._shuffle:
        return None
    return dict(zip(_SHUFFLE_ARGUMENTS, stage.args, strict=False), **stage.kw)


def _has_buffer(size: object) -> bool:
    return size not in (False, 0, 1)


def shuffles(stage: Any) -> dict[str, Any] | None:
    """The arguments of a `FilterFunction` that changes the order of its samples."""
    arguments = _shuffle_arguments(stage)
    return arguments if arguments is not None and _has_buffer(arguments.get("bufsize")) else None


def filter_parts(stage: Any) -> Parts:
    is_idle = _shuffle_arguments(stage) is not None and shuffles(stage) is None
    yield ".f", stage.f
    yield ".args", stage.args
    yield ".kw", stage.kw | {"seed": None} if is_idle else stage.kw


def detshuffle_parts(stage: Any) -> Parts:
    for name, value in vars(stage).items():
        if name != "seed" or _has_buffer(stage.bufsize):
            yield f".{name}", value
