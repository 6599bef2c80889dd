"""Lets any job invert the transforms that MONAI has recorded in a shared sample.

MONAI records each transform with its address, and inverts only where that is the transform's own.
A forked worker has its trainer's addresses, but another job's worker has not.
"""

import sys
from typing import Any

_MAX_DEPTH = 16


def forget_transform_ids(samples: Any) -> None:
    """Turn that check off in place. MONAI's `reset_ops_id` would also turn tuples into lists."""
    if "monai.transforms" in sys.modules:
        _forget(samples, False, _MAX_DEPTH)


def _forget(value: Any, is_in_record: bool, depth: int) -> None:
    monai = sys.modules["monai"]
    if not depth:
        return
    if isinstance(value, monai.data.MetaTensor):
        _forget([value.applied_operations, value.pending_operations], True, depth - 1)
    elif isinstance(value, dict):
        if is_in_record and "id" in value and "class" in value:
            value["id"] = monai.utils.TraceKeys.NONE
        for key, item in value.items():
            # Beside a plain array, the record has a key of its own.
            is_record = isinstance(key, str) and key.endswith("_transforms")
            _forget(item, is_in_record or is_record, depth - 1)
    elif isinstance(value, list | tuple):
        for item in value:
            _forget(item, is_in_record, depth - 1)
