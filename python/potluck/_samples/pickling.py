"""How one array, tensor, image or other value becomes bytes and comes back.

Feeds, the cache and shared models all use this module. Pickle takes containers and other objects
apart, and the picklers here step in where it would be slow or wrong.
"""

import collections
import copyreg
import functools
import importlib
import io
import pickle
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck._support.loaded import is_instance
from potluck.errors import InvalidArgument

_NUMERIC = "biufc"
# A subclass of tensor that changes one of these knows best how to pickle itself.
_TENSOR_HOOKS = ("__reduce_ex__", "__getstate__", "__setstate__", "__torch_dispatch__", "__slots__")


class Pickling:
    """Pickles single values. Unless it `allows_objects`, both directions refuse all but data."""

    def __init__(self, allows_objects: bool) -> None:
        self.allows_objects = allows_objects

    def dumps(self, value: object, canonical: bool = False) -> bytes:
        """If `canonical`, equal values give equal bytes, but a value that holds itself fails."""
        file = io.BytesIO()
        pickler = (_ObjectPickler if self.allows_objects else _DataPickler)(file, protocol=5)
        pickler.fast = canonical
        pickler.dump(value)
        return file.getvalue()

    def loads(self, data: bytes | memoryview) -> Any:
        if self.allows_objects:
            return pickle.loads(data)
        return _DataUnpickler(io.BytesIO(data)).load()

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

    class Search(_ObjectPickler):
        def check_tensor(self, tensor: Any) -> None:
            super().check_tensor(tensor)
            if not tensor.is_cpu:
                devices.append(str(tensor.device))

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
    """Whether this is a tensor that can be rebuilt from its class, dtype, shape and bytes alone."""
    return (
        _is_tensor_class(type(value))
        and value.is_cpu
        and value.layout == sys.modules["torch"].strided
        and not (value.requires_grad or value.is_quantized or value.is_nested or value.__dict__)
    )


def in_memory_order(value: Any) -> tuple[Any, tuple[int, ...]] | None:
    """An array or a tensor with its axes in the order of memory, and the axes that undo that.

    The result is None if they are in that order already. The order is worth keeping, because it
    decides which kernels torch uses for a batch, and so the last bits of a loss.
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


def bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    """The bytes in C order. They are copied only if they lie in another order, or are read-only."""
    return (array.ravel() if array.flags.writeable else array.flatten()).view(np.uint8)


def numpy_view(tensor: Any) -> NDArray[Any]:
    """An array with the tensor's shape and bytes. It shares the memory of a tensor on the CPU."""
    if integers := _numpy_dtype(tensor.dtype)[1]:
        tensor = tensor.detach().resolve_conj().resolve_neg().view(integers)
    return tensor.numpy(force=True)  # type: ignore[no-any-return]


def tensor_over(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """A tensor that views `data`, which is a buffer or a flat tensor of bytes."""
    torch = sys.modules["torch"]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    if type(data) is torch.Tensor:
        return data.view(dtype).view(shape)
    numpy_dtype, integers = _numpy_dtype(dtype)
    tensor = torch.from_numpy(np.ndarray(shape, numpy_dtype, data))
    return tensor.view(dtype) if integers else tensor


@functools.cache
def _numpy_dtype(dtype: Any) -> tuple[np.dtype[Any], Any]:
    """NumPy's dtype for one of torch's. NumPy lacks some, such as bfloat16. Integers of the same
    size then stand in for it, and the second result is torch's dtype for those."""
    try:
        return sys.modules["torch"].empty(0, dtype=dtype, device="cpu").numpy().dtype, None
    except TypeError:
        integers = f"int{8 * dtype.itemsize}"
        return np.dtype(integers), tensor_dtype(integers)


def tensor_dtype(name: str) -> Any:
    import torch

    return vars(torch)[name]


def dtype_name(dtype: Any) -> str:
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


class _ArrayPickler(pickle.Pickler):
    """Each `reduce_` method returns what `__reduce__` would, or NotImplemented to ask that."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return self.reduce_array(value)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return self.reduce_tensor(value)
        if isinstance(value, np.generic) and value.dtype.kind in _NUMERIC:
            return _load_scalar, (value.tobytes(), value.dtype.str)
        return self.reduce_other(value)

    def reduce_array(self, array: Any) -> Any:
        if array.dtype.kind not in _NUMERIC:
            return NotImplemented
        return _load_array, (_buffer(array), array.dtype.str, array.shape)

    def reduce_tensor(self, tensor: Any) -> Any:
        # torch's own pickling is slow, and saves the whole storage behind a view.
        return self.reduce_plain_tensor(tensor) if is_plain_tensor(tensor) else NotImplemented

    def reduce_plain_tensor(self, tensor: Any) -> Any:
        # NumPy views a copy, because torch never again resizes a tensor that NumPy has viewed.
        data = bytes_of(numpy_view(tensor.clone()))
        return _load_tensor, (type(tensor), data, dtype_name(tensor.dtype), tuple(tensor.shape))

    def reduce_other(self, value: Any) -> Any:
        return NotImplemented


class _DataPickler(_ArrayPickler):
    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        is_plain = _is_plain_maker(value) or _is_plain_maker(type(value))
        if reduced is NotImplemented and not is_plain:
            raise _refusal(f"{type(value).__module__}.{type(value).__qualname__}")
        return reduced


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _find_plain_maker(module, name)


class _ObjectPickler(_ArrayPickler):
    def check_tensor(self, tensor: Any) -> None:
        """Raise if the tensor would not work as before in the process that loads it."""
        if not tensor.is_leaf:
            raise cut_gradient()

    def reduce_tensor(self, tensor: Any) -> Any:
        self.check_tensor(tensor)
        if is_plain_tensor(tensor):
            reordered = in_memory_order(tensor)
            return (permuted, reordered) if reordered else self.reduce_plain_tensor(tensor)
        torch, cls = sys.modules["torch"], type(tensor)
        is_stock = all(
            getattr(cls, it, None) is getattr(torch.Tensor, it, None) for it in _TENSOR_HOOKS
        )
        has_attributes = vars(tensor) or cls is not torch.Tensor
        is_dense = tensor.layout == torch.strided
        if is_stock and has_attributes and is_dense and not tensor.requires_grad:
            # torch's own pickling copies the data several times, which matters for MONAI's volumes.
            return _subclass, (cls, tensor.as_subclass(torch.Tensor), vars(tensor))
        return NotImplemented

    def reduce_other(self, value: Any) -> Any:
        if not is_instance(value, "PIL.ImageFile", "ImageFile"):
            return NotImplemented
        # Pillow pickles an opened image as its class, without what that class's methods need.
        return _load_image, (value.copy(), value.format, getattr(value, "filename", ""))


class ViewPickler(_ObjectPickler):
    """Copies no array or tensor, but offers its memory to the pickler's `buffer_callback`.

    It names the functions that load them by number, which keeps a small pickle small and quick.
    The other picklers cannot do that, because seeds are derived from the bytes of pickled keys.
    """

    def reduce_array(self, array: Any) -> Any:
        if array.dtype.kind not in _NUMERIC:
            # Pickle would give a read-only array back read-only.
            return NotImplemented if array.flags.writeable else array.copy("K").__reduce_ex__(5)
        if reordered := in_memory_order(array):
            return permuted, reordered
        return _array, (array.shape, array.dtype.str, _buffer(array))

    def reduce_plain_tensor(self, tensor: Any) -> Any:
        if type(tensor) is not (plain := sys.modules["torch"].Tensor):
            return _subclass, (type(tensor), tensor.as_subclass(plain), {})
        return _tensor, (tuple(tensor.shape), dtype_name(tensor.dtype), _buffer(numpy_view(tensor)))


def _buffer(array: NDArray[Any]) -> pickle.PickleBuffer:
    return pickle.PickleBuffer(bytes_of(array))  # type: ignore[arg-type]


def cut_gradient() -> RuntimeError:
    return RuntimeError(
        "a sample has a tensor that requires a gradient, which cannot flow from one process to "
        "another. Detach it, or use num_workers=0"
    )


# Stored states and the cache's entries name `permuted` and the functions below. So these must stay
# in this module, and their arguments must keep their meaning.


def _load_scalar(data: bytes, dtype: str) -> Any:
    return np.frombuffer(data, dtype)[0]


def _load_array(data: bytearray, dtype: str, shape: tuple[int, ...]) -> Any:
    return np.frombuffer(data, dtype).reshape(shape)


def _load_tensor(cls: type, data: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    tensor = tensor_over(data, tensor_dtype(dtype), shape)
    return tensor if type(tensor) is cls else tensor.as_subclass(cls)


def _load_image(image: Any, format: str | None, filename: str) -> Any:
    image.format, image.filename = format, filename
    return image


def _array(shape: tuple[int, ...], dtype: str, data: Any) -> Any:
    return np.ndarray(shape, dtype, data)


def _tensor(shape: tuple[int, ...], dtype: str, data: Any) -> Any:
    return tensor_over(data, tensor_dtype(dtype), shape)


def _subclass(cls: type, tensor: Any, attributes: dict[str, Any]) -> Any:
    tensor = tensor.as_subclass(cls)
    vars(tensor).update(attributes)
    return tensor


# With a number of its own, a function takes five bytes of a pickle, and not its whole name.
for _number, _name in enumerate(
    ("_array", "_tensor", "_subclass"), int.from_bytes(b"PLK\0", "big")
):
    copyreg.add_extension(__name__, _name, _number)
