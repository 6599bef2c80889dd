"""A result as the parts of an entry: its pickle, and then the memory of each large array.

An array is used where it lies in the entry's memory, and never copied.
"""

import copyreg
import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from potluck._cache.job import Uncacheable
from potluck._random.draws import Aftermath
from potluck._samples import pickling

Part = NDArray[np.uint8]
_MIN_OWN_PART = 2048
_TENSOR_HOOKS = ("__reduce_ex__", "__getstate__", "__setstate__", "__torch_dispatch__", "__slots__")
# The protocol's number and the first frame's length are optional, and would swell a small entry.
_OPTIONAL_START, _OPTIONAL_BYTES = pickle.PROTO + b"\x05" + pickle.FRAME, 11


class WithEffects(NamedTuple):
    """A result whose call did something else too, which a hit must repeat."""

    value: Any
    generators: Aftermath | None
    imports: list[str]
    settings_after: bytes
    """The digest of the function's settings once those modules are imported."""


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


class _ResultPickler(pickling.SamplePickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            return _reduce_tensor(torch, value)
        if type(value) is not np.ndarray:
            return pickling.reduce_opened_image(value) or super().reducer_override(value)
        if value.dtype.kind not in "biufc":
            # Pickle would give a read-only array back read-only.
            return NotImplemented if value.flags.writeable else value.copy("K").__reduce_ex__(5)
        if reordered := pickling.in_memory_order(value):
            return pickling.permuted, reordered
        data = np.require(value, requirements=["C", "W"]).reshape(-1).view(np.uint8)
        return _array, (value.shape, value.dtype.str, pickle.PickleBuffer(data))  # type: ignore[arg-type]


def _reduce_tensor(torch: Any, tensor: Any) -> Any:
    if tensor.grad_fn is not None:
        raise Uncacheable("gradients could not flow through it. Use torch.no_grad()")
    if not tensor.is_cpu:
        # Pickle would put it on that very device, whichever rank loads it.
        raise Uncacheable(f"it holds a tensor on the device {tensor.device}. Return it with .cpu()")
    cls = type(tensor)
    if not pickling.is_plain_tensor(tensor):
        is_stock = all(
            getattr(cls, it, None) is getattr(torch.Tensor, it, None) for it in _TENSOR_HOOKS
        )
        has_attributes = vars(tensor) or cls is not torch.Tensor
        if is_stock and has_attributes and tensor.layout == torch.strided:
            # torch's own pickling copies the data several times, which matters for MONAI's volumes.
            return _subclass, (cls, tensor.as_subclass(torch.Tensor), vars(tensor))
        return NotImplemented
    if cls is not torch.Tensor:
        return _subclass, (cls, tensor.as_subclass(torch.Tensor), {})
    if reordered := pickling.in_memory_order(tensor):
        return pickling.permuted, reordered
    flat = tensor.resolve_conj().resolve_neg().contiguous()
    data = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
    dtype = pickling.tensor_dtype_name(tensor.dtype)
    return _tensor, (tuple(tensor.shape), dtype, pickle.PickleBuffer(data))


# Entries name the functions below, so their arguments must keep their meaning.


def _array(shape: tuple[int, ...], dtype: str, data: Any) -> Any:
    return np.ndarray(shape, dtype, data)


def _tensor(shape: tuple[int, ...], dtype: str, data: Any) -> Any:
    data = np.frombuffer(data, np.uint8)
    return pickling.tensor_over(data, pickling.tensor_dtype(dtype), shape)


def _subclass(cls: type, tensor: Any, attributes: dict[str, Any]) -> Any:
    tensor = tensor.as_subclass(cls)
    vars(tensor).update(attributes)
    return tensor


# With a number of its own, a function takes five bytes of a pickle, and not its whole name.
for _number, _name in enumerate(
    ("_array", "_tensor", "_subclass"), int.from_bytes(b"PLK\0", "big")
):
    copyreg.add_extension(__name__, _name, _number)
