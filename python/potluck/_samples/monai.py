"""Lets any job invert the transforms that MONAI has recorded in a shared sample.

MONAI records each transform with its address, and inverts only where that is the transform's own.
A forked worker has its trainer's addresses, but another job's worker has not.
"""

import sys
from typing import Any

from potluck._objects.data import contents


def forget_transform_ids(samples: Any) -> None:
    """Turn that check off in place. MONAI's `reset_ops_id` would also turn tuples into lists."""
    if "monai.transforms" not in sys.modules:
        return
    monai, histories = sys.modules["monai"], []
    for value in contents(samples):
        if isinstance(value, monai.data.MetaTensor):
            histories += [value.applied_operations, value.pending_operations]
        elif isinstance(value, dict):
            # Beside a plain array, the history has a key of its own.
            histories += [it for key, it in value.items() if str(key).endswith("_transforms")]
    for record in contents(histories):
        if isinstance(record, dict) and "id" in record and "class" in record:
            record["id"] = monai.utils.TraceKeys.NONE
