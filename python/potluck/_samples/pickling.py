"""Pickling for what is not a column of like arrays."""

import collections
import functools
import importlib
import io
import pickle
import sys
from typing import Any

import numpy as np

from potluck._support.loaded import is_instance
from potluck.errors import InvalidArgument


class Pickling:
    """Pickles single values. Unless it `allows_objects`, both directions refuse all but data."""

    def __init__(self, allows_objects: bool) -> None:
        self.allows_objects = allows_objects

    def dumps(self, value: object, canonical: bool = False) -> bytes:
        """If `canonical`, equal values give equal bytes, but a value that holds itself fails."""
        file = io.BytesIO()
        pickler = (_WorkerPickler if self.allows_objects else _PlainPickler)(file, protocol=5)
        pickler.fast = canonical
        pickler.dump(value)
        return file.getvalue()

    def loads(self, data: bytes | memoryview) -> Any:
        if self.allows_objects:
            return pickle.loads(data)
        return _PlainUnpickler(io.BytesIO(data)).load()

    def copied(self, sample: Any) -> Any:
        """A sample as another process would get it."""
        return self.loads(self.dumps(sample))

    def dump_key(self, key: object) -> bytes:
        return self.dumps(key, canonical=True)

    def load_key(self, key: int | bytes) -> Any:
        return self.loads(key) if isinstance(key, bytes) else key

    def find_class(self, module: str, name: str) -> Any:
        if self.allows_objects:
            return _attribute(importlib.import_module(module), name)
        return _find_plain_maker(module, name)


def device_in(sample: Any) -> str | None:
    """The device of a tensor in the sample that is not in main memory."""
    devices = []

    class Search(_WorkerPickler):
        def reducer_override(self, value: Any) -> Any:
            if is_instance(value, "torch", "Tensor") and not value.is_cpu:
                devices.append(str(value.device))
            return super().reducer_override(value)

    Search(io.BytesIO(), protocol=5).dump(sample)
    return devices[0] if devices else None


def _attribute(module: object, name: str) -> Any:
    return functools.reduce(lambda outer, part: getattr(outer, part, None), name.split("."), module)


def _find_plain_maker(module: str, name: str) -> Any:
    # The module is not imported, because importing runs code too.
    found = _attribute(sys.modules.get(module), name)
    if not _is_plain_maker(found):
        raise _refusal(f"{module}.{name}")
    return found


def is_plain_tensor(value: Any) -> bool:
    """Whether a dtype, a shape, the bytes and the class say all there is to say."""
    return (
        _is_tensor_class(type(value))
        and value.is_cpu
        and value.layout == sys.modules["torch"].strided
        and not (value.requires_grad or value.is_quantized or value.is_nested or value.__dict__)
    )


def in_memory_order(value: Any) -> tuple[Any, tuple[int, ...]] | None:
    """An array or a tensor with its axes in the order of memory, and the axes that undo that.

    None if they are in that order already. The layout decides which kernels torch uses for a
    batch, and so the last bits of a loss.
    """
    is_array = isinstance(value, np.ndarray)
    if value.flags.c_contiguous if is_array else value.is_contiguous():
        return None
    strides = value.strides if is_array else value.stride()
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    if order == sorted(order) or min(strides) <= 0:
        return None
    return permuted(value, tuple(order)), tuple(map(order.index, range(len(order))))


def permuted(value: Any, axes: tuple[int, ...]) -> Any:
    if isinstance(value, np.ndarray):
        return value.transpose(axes)
    return value.permute(axes).as_subclass(type(value))


def tensor_over(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """A tensor that views `data`, which is a flat array or tensor of bytes."""
    import torch

    if not len(data):
        return torch.empty(shape, dtype=dtype)
    flat = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
    return flat.view(dtype).view(shape)


def tensor_dtype(name: str) -> Any:
    import torch

    return vars(torch)[name]


def tensor_dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _is_tensor_class(cls: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and (
        cls is torch.Tensor
        or (issubclass(cls, torch.Tensor) and cls.__module__.startswith("torchvision."))
    )


def _is_plain_maker(maker: Any) -> bool:
    if not isinstance(maker, type):
        return maker is _load_tensor or maker is _load_array or maker is _load_scalar
    is_named_tuple = issubclass(maker, tuple) and hasattr(maker, "_fields")
    is_built_in = maker in (tuple, list, dict, collections.OrderedDict, complex)
    return is_built_in or is_named_tuple or _is_tensor_class(maker)


def _refusal(name: str) -> InvalidArgument:
    return InvalidArgument(
        f"a {name!r:.200} would cross hosts as a pickled object. Use arrays, tensors, numbers, "
        "text and containers, or add allow_pickle=true to the endpoint on every host"
    )


class SamplePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biufc":
            return _load_scalar, (value.tobytes(), value.dtype.str)
        if type(value) is np.ndarray and value.dtype.kind in "biufc":
            data: Any = np.require(value, requirements=["C", "W"]).reshape(-1).view(np.uint8)
            return _load_array, (pickle.PickleBuffer(data), value.dtype.str, value.shape)
        # torch's own pickling is slow, and saves the whole storage behind a view.
        if is_plain_tensor(value):
            packed = sys.modules["torch"].empty(value.numel(), dtype=value.dtype)
            packed.view(value.shape).copy_(value)
            data = packed.view(tensor_dtype("uint8")).numpy()
            dtype = tensor_dtype_name(value.dtype)
            return _load_tensor, (type(value), data, dtype, tuple(value.shape))
        return NotImplemented


class _WorkerPickler(SamplePickler):
    def reducer_override(self, value: Any) -> Any:
        if is_instance(value, "torch", "Tensor") and not value.is_leaf:
            raise cut_gradient()
        if is_plain_tensor(value) and (reordered := in_memory_order(value)):
            return permuted, reordered
        return reduce_opened_image(value) or super().reducer_override(value)


def reduce_opened_image(value: Any) -> tuple[Any, ...] | None:
    """Pillow pickles an opened image as its class, without what that class's methods need."""
    if not is_instance(value, "PIL.ImageFile", "ImageFile"):
        return None
    return _load_image, (value.copy(), value.format, getattr(value, "filename", ""))


def cut_gradient() -> RuntimeError:
    return RuntimeError(
        "a sample has a tensor that requires a gradient, which cannot flow from one process to "
        "another. Detach it, or use num_workers=0"
    )


def _load_image(image: Any, format: str | None, filename: str) -> Any:
    image.format, image.filename = format, filename
    return image


class _PlainPickler(SamplePickler):
    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        is_plain = _is_plain_maker(value) or _is_plain_maker(type(value))
        if reduced is NotImplemented and not is_plain:
            raise _refusal(f"{type(value).__module__}.{type(value).__qualname__}")
        return reduced


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _find_plain_maker(module, name)


# Stored pickles name the functions below, so their arguments must keep their meaning.


def _load_scalar(data: bytes, dtype: str) -> Any:
    return np.frombuffer(data, dtype)[0]


def _load_array(data: bytearray, dtype: str, shape: tuple[int, ...]) -> Any:
    return np.frombuffer(data, dtype).reshape(shape)


def _load_tensor(cls: type, data: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    tensor = tensor_over(data, tensor_dtype(dtype), shape)
    return tensor if type(tensor) is cls else tensor.as_subclass(cls)
