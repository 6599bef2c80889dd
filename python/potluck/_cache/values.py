"""A result as the parts of an entry: its pickle, and then the memory of each large array.

An array is read from disk straight into its own memory, and never copied again.
"""

import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck._cache.arguments import Uncacheable
from potluck._samples.pickling import SamplePickler

Part = NDArray[np.uint8]
_MIN_OWN_PART = 2048
_TENSOR_HOOKS = ("__reduce_ex__", "__getstate__", "__setstate__", "__torch_dispatch__", "__slots__")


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
    return [np.frombuffer(stream.getvalue(), np.uint8), *parts]


def decode(parts: Sequence[Part]) -> Any:
    """The value views the memory of `parts`."""
    return pickle.loads(parts[0].data, buffers=parts[1:])


def decode_copy(parts: Sequence[Part]) -> Any:
    return decode([parts[0], *(part.copy() for part in parts[1:])])


class _ResultPickler(SamplePickler):
    def reducer_override(self, value: Any) -> Any:
        if (reduced := super().reducer_override(value)) is not NotImplemented:
            return reduced
        if type(value) is np.ndarray and not value.flags.writeable:
            # Pickle would give it back read-only.
            return value.copy().__reduce_ex__(5)
        tensor_class: Any = getattr(sys.modules.get("torch"), "Tensor", ())
        if not isinstance(value, tensor_class):
            return NotImplemented
        if value.grad_fn is not None:
            raise Uncacheable("gradients could not flow through it. Use torch.no_grad()")
        cls = type(value)
        is_stock = all(
            getattr(cls, at, None) is getattr(tensor_class, at, None) for at in _TENSOR_HOOKS
        )
        if is_stock and vars(value) and value.layout == sys.modules["torch"].strided:
            # torch's own pickling copies the data several times, which matters for MONAI's volumes.
            return _with_attributes, (cls, value.as_subclass(tensor_class), vars(value))
        return NotImplemented


def _with_attributes(cls: type, tensor: Any, attributes: dict[str, Any]) -> Any:
    """Entries name this function, so its arguments must keep their meaning."""
    tensor = tensor.as_subclass(cls)
    vars(tensor).update(attributes)
    return tensor
