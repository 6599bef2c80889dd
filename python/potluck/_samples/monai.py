"""Lets any job invert the transforms that MONAI has recorded in a shared sample.

MONAI records each transform with its address, and inverts only where that is the transform's own.
A forked worker has its trainer's addresses, but another job's worker has not.
"""

import sys
from typing import Any

_MAX_DEPTH = 8


def forget_transform_ids(samples: Any) -> None:
    """Turn that check off in place, as MONAI's own `PersistentDataset` does."""
    if "monai.transforms" in sys.modules:
        _forget(samples, _MAX_DEPTH)


def _forget(value: Any, depth: int) -> None:
    monai = sys.modules["monai"]
    if isinstance(value, monai.data.MetaTensor):
        monai.transforms.reset_ops_id(value)
    elif isinstance(value, dict) and depth:
        for key, item in value.items():
            # Beside a plain array, the record has a key of its own.
            if isinstance(key, str) and key.endswith("_transforms") and isinstance(item, list):
                item[:] = monai.transforms.reset_ops_id(item)
            else:
                _forget(item, depth - 1)
    elif isinstance(value, list | tuple) and depth:
        for item in value:
            _forget(item, depth - 1)
