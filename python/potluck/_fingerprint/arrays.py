"""Arrays, tensors and buffers: by content, or by file and offset where they map a file."""

import bisect
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from potluck._native import digest_array
from potluck._objects import data
from potluck._objects.traversal import SHARED, HeldFile, Parts
from potluck._support.lazy import lazy
from potluck._support.loaded import loaded

_SLAB_BYTES = 1 << 24
# A line of /proc/self/maps that has an inode and is no private copy: its start, end, permissions,
# offset and path.
_NOT_OWN_MEMORY = re.compile(r"(\w+)-(\w+) (?!rw-p)(\S+) (\w+) \S+ [1-9]\d* *(.*)")


class TensorLayout(NamedTuple):
    """Tells native code which of a table's tensors it can read by their bytes alone."""

    exchange: object
    """DLPack's table of C functions, or None in the releases of torch that lack it."""
    to_dlpack: Callable[[Any], object]
    doubtful: list[tuple[int, int]]
    """Ranges of addresses, in rising order, in which it must ask `is_private`."""
    is_private: Callable[[Any], bool]
    """Whether a tensor's memory is neither a file's nor shared with another process."""


@dataclass
class _Mapping:
    start: int
    end: int
    permissions: str
    offset: int
    path: str

    @property
    def is_shared_memory(self) -> bool:
        anonymous = self.path.endswith(" (deleted)") or not self.path.startswith("/")
        segment = os.path.dirname(self.path) == "/dev/shm" and "w" in self.permissions
        return "s" in self.permissions and (anonymous or segment)

    @property
    def mirrors_file(self) -> bool:
        copy_on_write = "w" in self.permissions and "p" in self.permissions
        return not copy_on_write and not self.is_shared_memory and os.path.isfile(self.path)


class Arrays:
    def parts(self, value: Any) -> Parts:
        if issubclass(type(value), np.ndarray):
            return self._ndarray(value)
        is_tensor = issubclass(type(value), loaded("torch", "Tensor") or ())
        return self._tensor(value) if is_tensor else self._buffer(value)

    def _ndarray(self, value: Any) -> Parts:
        array = np.ndarray.view(value, np.ndarray)
        yield ".dtype", array.dtype.str if array.dtype.kind in "biufc" else repr(array.dtype)
        yield ".shape", array.shape
        if array.dtype.hasobject or array.dtype.kind == "T":
            yield ".flat", array.ravel().tolist()
        elif array.size:
            yield from self._memory(array)
            if array.dtype.kind in "SU":
                # One string lets the digest notice relative paths.
                yield ".flat[0]", array.flat[0].item()

    def _buffer(self, value: Any) -> Parts:
        view = memoryview(value)
        yield ".format", (view.format, view.shape)
        yield from self._ndarray(np.frombuffer(view if view.c_contiguous else bytes(view), "u1"))

    def _tensor(self, value: Any) -> Parts:
        torch, tensor = sys.modules["torch"], data.plain_tensor(value)
        yield ".dtype", (str(tensor.dtype), str(tensor.layout), tensor.device.type)
        if dense := data.dense_parts(tensor):
            yield from dense
            return
        yield ".shape", tuple(tensor.shape)
        if tensor.numel():
            if tensor.device.type == "cpu" and _is_shared(tensor.untyped_storage()):
                yield SHARED
            flat = tensor.cpu().resolve_conj().resolve_neg().contiguous()
            flat = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
            # `.numpy()` would forbid resizing the storage from then on.
            array = np.from_dlpack(flat)
            yield from self._memory(array, may_be_shared=False)

    def tensor_layout(self, is_long_table: bool) -> TensorLayout:
        """Asking about each tensor is slow. It is needed only to tell Potluck's own use of shared
        memory from the user's, and a long table's tensors are too many to be moved there."""
        torch = sys.modules["torch"]
        exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        doubtful = [(0, sys.maxsize)]
        if is_long_table:
            found = filter(None, map(_NOT_OWN_MEMORY.match, self._maps))
            doubtful = [(int(line[1], 16), int(line[2], 16)) for line in found]
        return TensorLayout(exchange, torch.utils.dlpack.to_dlpack, doubtful, self._is_private)

    def _is_private(self, tensor: Any) -> bool:
        mapping = self._mapping_at(tensor.data_ptr())
        return not (mapping and mapping.mirrors_file) and not _is_shared(tensor.untyped_storage())

    def _memory(self, array: Any, may_be_shared: bool = True) -> Parts:
        address = array.__array_interface__["data"][0]
        mapping = self._mapping_at(address) if _borrows_memory(array) else None
        if mapping and mapping.mirrors_file:
            offset = mapping.offset + address - mapping.start
            yield HeldFile(mapping.path, is_mapped=True)
            yield ".file", (mapping.path, offset, array.strides)
            return
        if mapping and may_be_shared and mapping.is_shared_memory:
            yield SHARED
        yield ".data", _content(array)

    def _mapping_at(self, address: int) -> _Mapping | None:
        """The file or the shared memory that an address lies in."""
        lines = self._maps
        index = bisect.bisect(lines, address, key=lambda line: int(line.partition("-")[0], 16)) - 1
        line = _NOT_OWN_MEMORY.match(lines[max(index, 0)])
        if not line or not int(line[1], 16) <= address < int(line[2], 16):
            return None
        return _Mapping(int(line[1], 16), int(line[2], 16), line[3], int(line[4], 16), line[5])

    @lazy
    def _maps(self) -> list[str]:
        """The kernel knows which file a view reads; `np.memmap.offset` is wrong after slicing."""
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            return maps.read().rstrip("\n").split("\n")


@cache
def _once_private() -> dict[int, object]:
    """The storages that were in private memory when first seen. The table holds torch's own weak
    references, because Python's do not work for a storage of torch 2.1."""
    table: dict[int, object] = sys.modules["torch"].multiprocessing.reductions.SharedCache()
    return table


def _is_shared(storage: Any) -> bool:
    """Whether the storage has been in shared memory since it was first seen.

    Starting a worker by spawn moves the trainer's tensors there. That is transport, and not a
    channel of the user's.
    """
    seen, address = _once_private(), storage._cdata
    if address not in seen and not storage.is_shared():
        # While the reference is in the table, no other storage can get this address.
        seen[address] = sys.modules["torch"].multiprocessing.reductions.StorageWeakRef(storage)
    return address not in seen


def _borrows_memory(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return array is not None


def _content(array: Any) -> list[object]:
    """Digests of the elements in C order, slab by slab, so a strided view is never copied whole."""
    if array.dtype.names:  # Fields are read one by one, because padding holds arbitrary bytes.
        return [_content(array[name]) for name in array.dtype.names]
    array = np.atleast_1d(array)
    rows = max(1, _SLAB_BYTES * len(array) // max(1, array.nbytes))
    slabs = (np.ascontiguousarray(array[at : at + rows]) for at in range(0, len(array), rows))
    return [digest_array(slab.reshape(-1).view(np.uint8)) for slab in slabs]
