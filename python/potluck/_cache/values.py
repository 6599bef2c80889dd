"""A result as the parts of an entry: its pickle, and then the memory of each large array.

An array is used where it lies in the entry's memory, and never copied.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck._cache.job import Uncacheable
from potluck._samples import pickling

Part = NDArray[np.uint8]
_MIN_OWN_PART = 2048
# The protocol's number and the first frame's length are optional, and would swell a small entry.
_OPTIONAL_START, _OPTIONAL_BYTES = pickle.PROTO + b"\x05" + pickle.FRAME, 11


def encode(value: object) -> list[Part]:
    """The parts may view the value's memory."""
    parts: list[Part] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if data.nbytes < _MIN_OWN_PART:
            return True
        parts.append(np.frombuffer(data, np.uint8))
        return False

    stream = io.BytesIO()
    _ResultPickler(stream, 5, buffer_callback=stays_in_pickle).dump(value)
    pickled = stream.getvalue()
    start = _OPTIONAL_BYTES if pickled.startswith(_OPTIONAL_START) else 0
    return [np.frombuffer(pickled, np.uint8, offset=start), *parts]


def decode(parts: Sequence[Part]) -> Any:
    """The value views the memory of `parts`."""
    return pickle.loads(parts[0].data, buffers=parts[1:], fix_imports=False)


def decode_copy(parts: Sequence[Part]) -> Any:
    return decode([parts[0], *(part.copy() for part in parts[1:])])


class _ResultPickler(pickling.ViewPickler):
    def check_tensor(self, tensor: Any) -> None:
        if tensor.grad_fn is not None:
            raise Uncacheable("gradients could not flow through it. Use torch.no_grad()")
        if not tensor.is_cpu:
            # Pickle would put it on that very device, whichever rank loads it.
            device = tensor.device
            raise Uncacheable(f"it holds a tensor on the device {device}. Return it with .cpu()")
