"""Pickling for what is not a column of like arrays."""

import io
import pickle
import sys
from typing import Any

import numpy as np


def dumps(value: object, *, canonical: bool = False) -> bytes:
    """Pickle `value`. If `canonical`, equal values give equal bytes, but cycles fail."""
    file = io.BytesIO()
    pickler = _Pickler(file, protocol=5)
    pickler.fast = canonical
    pickler.dump(value)
    return file.getvalue()


def dump_key(key: object) -> bytes:
    return dumps(key, canonical=True)


def load_key(key: int | bytes) -> Any:
    return pickle.loads(key) if isinstance(key, bytes) else key


def is_plain_tensor(value: Any) -> bool:
    """Whether a dtype, a shape, the bytes and the class say all there is to say."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and isinstance(value, torch.Tensor)
        and (type(value) is torch.Tensor or type(value).__module__.startswith("torchvision."))
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested or value.__dict__)
    )


def tensor_over(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """A tensor that views `data`, which is a flat array or tensor of bytes."""
    import torch

    if not len(data):
        return torch.empty(shape, dtype=dtype)
    flat = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
    return flat.view(dtype).view(shape)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch's own pickling is slow, and saves the whole storage behind a view.
        if not is_plain_tensor(value):
            return NotImplemented
        import torch

        packed = torch.empty(value.numel(), dtype=value.dtype)
        packed.view(value.shape).copy_(value)
        data = packed.view(torch.uint8).numpy()
        return _load_tensor, (type(value), data, value.dtype, tuple(value.shape))


def _load_tensor(cls: type, data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    tensor = tensor_over(data, dtype, shape)
    return tensor if type(tensor) is cls else tensor.as_subclass(cls)
