"""The kinds of array that a batch can be made of."""

import copy
import functools
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from potluck._samples.pickling import tensor_over

_TORCH_COLLATION = "torch.utils.data._utils.collate"


class Output:
    """NumPy arrays, in the structure that torch's default collation gives."""

    def adopt(self, stacked: Any, pinned: Any) -> Any:
        """Take a column that is stacked already. `pinned` is the tensor under it, if any."""
        return _to_numpy(stacked)

    def stacks_as_usual(self) -> bool:
        """Whether copying like arrays and numbers one after another is what `collate` does."""
        return True

    def collate(self, samples: Sequence[Any]) -> Any:
        first = samples[0]
        if isinstance(first, str | bytes):
            return samples
        if hasattr(first, "__array__") or isinstance(first, int | float):
            return np.stack([np.asarray(_to_numpy(sample)) for sample in samples])
        if isinstance(first, Mapping):
            return _like(first, {key: self.collate([s[key] for s in samples]) for key in first})
        if not isinstance(first, Sequence):
            raise TypeError(f"a {type(first)} cannot be collated by default; pass a collate_fn")
        if any(len(sample) != len(first) for sample in samples):
            raise RuntimeError("the samples are sequences of unequal length; pass a collate_fn")
        return _like(first, [self.collate(column) for column in zip(*samples, strict=True)])

    def convert(self, sample: Any) -> Any:
        """What `batch_size=None` makes of one sample."""
        return _map_leaves(_to_numpy, sample)

    def finish(self, batch: Any) -> Any:
        """The last step, in the trainer, for any batch."""
        return batch


class NumpyOutput(Output):
    def finish(self, batch: Any) -> Any:
        # A collate_fn may have made tensors.
        return (
            _map_leaves(_to_numpy, batch, keep_tuples=True) if sys.modules.get("torch") else batch
        )


class JaxOutput(Output):
    def finish(self, batch: Any) -> Any:
        import jax

        def to_jax(leaf: Any) -> Any:
            leaf = _to_numpy(leaf)
            is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
            return jax.device_put(leaf) if is_numeric else leaf

        return _map_leaves(to_jax, batch, keep_tuples=True)


class TorchOutput(Output):
    def adopt(self, stacked: Any, pinned: Any) -> Any:
        if not isinstance(stacked, np.ndarray):
            return stacked
        tensor = sys.modules["torch"].from_numpy(stacked)
        if pinned is None:
            return tensor
        # Through the pinned tensor itself, so that torch tracks copies that still read it.
        return tensor_over(pinned[: stacked.nbytes], tensor.dtype, stacked.shape)

    def stacks_as_usual(self) -> bool:
        registered = sys.modules[_TORCH_COLLATION].default_collate_fn_map.items()
        return all(_is_stock(kind, function) for kind, function in registered)

    def collate(self, samples: Sequence[Any]) -> Any:
        return sys.modules["torch"].utils.data.default_collate(samples)

    def convert(self, sample: Any) -> Any:
        return sys.modules["torch"].utils.data.default_convert(sample)


OUTPUTS: dict[str, Output] = {"torch": TorchOutput(), "numpy": NumpyOutput(), "jax": JaxOutput()}


@functools.lru_cache(maxsize=64)
def _is_stock(kind: type | tuple[type, ...], function: object) -> bool:
    """Whether this is one of the entries that torch itself puts in `default_collate_fn_map`."""
    names = {"Tensor": "tensor", "ndarray": "numpy_array", "bytes": "str"}
    name = names.get(kind.__name__, kind.__name__) if isinstance(kind, type) else "numpy_scalar"
    return function is getattr(sys.modules[_TORCH_COLLATION], f"collate_{name}_fn", None)


def _to_numpy(leaf: Any) -> Any:
    torch = sys.modules.get("torch")
    return leaf.numpy(force=True) if torch and isinstance(leaf, torch.Tensor) else leaf


def _like(model: Any, contents: Any) -> Any:
    if isinstance(model, MutableMapping):
        clone = copy.copy(model)
        clone.update(contents)
        return clone
    return type(model)(*contents) if hasattr(model, "_fields") else contents


def _map_leaves(change: Callable[[Any], Any], value: Any, keep_tuples: bool = False) -> Any:
    if isinstance(value, Mapping):
        return _like(value, {k: _map_leaves(change, v, keep_tuples) for k, v in value.items()})
    if isinstance(value, tuple | list):
        items = [_map_leaves(change, item, keep_tuples) for item in value]
        return tuple(items) if keep_tuples and type(value) is tuple else _like(value, items)
    return change(value)
