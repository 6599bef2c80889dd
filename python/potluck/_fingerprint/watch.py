"""Tells in microseconds whether something that a fingerprint has looked at may have changed.

A fingerprint takes too long to repeat for each call. Comparing the addresses of some thousand
objects does not. If all that the fingerprint read fits into that, the watch is *complete*: while it
shows no change, the fingerprint is what it was. Otherwise it covers the smallest things in full
and a few items of the rest.
"""

import collections
import ctypes
import datetime
import decimal
import functools
import gc
import mmap
import os
import pathlib
import re
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from potluck._fingerprint import config_kinds, environment
from potluck._native import Watch, digest_array
from potluck._objects import data, libraries, origins
from potluck._objects.classes import (
    HEAP_TYPE,
    class_of,
    has_hidden_state,
    lineage,
    member_of,
    slots,
    unobserved,
)
from potluck._objects.imports import Imported
from potluck._objects.methods import MethodCall
from potluck._objects.trace import Trace, Versioned
from potluck._objects.traversal import Remark, Visitor
from potluck._objects.variables import MISSING
from potluck._random.generators import is_generator
from potluck._support.interception import Replacement
from potluck._support.loaded import loaded

# What a check may cost, in comparisons of an address. Each takes a few nanoseconds.
_MAX_COST = 16_384
_COST_OF_A_CALL = 8
_COST_OF_A_TENSOR = 512
_BYTES_PER_COST = 32
# Whatever a check may cost, the watch itself must not take much memory.
_MAX_SOURCES = 1 << 16
_MAX_COPIED_BYTES = 1 << 16
# The parts of a longer container are more likely samples than settings, so they come last.
_MAX_SETTINGS = 64
# Of a large array or list only this many items are watched. They show a shuffle or a rescaling.
_SAMPLED_ITEMS = 32
_MAX_SAMPLED_OBJECTS = 256
_MAX_SAMPLED_TENSORS = 4
# Instances of these hold nothing that can change, or only objects that the digest has met anyway.
_IMMUTABLE = (
    *(datetime.date, datetime.time, datetime.timedelta, datetime.timezone, decimal.Decimal),
    *(np.bool_, np.character, np.dtype, np.number, np.ufunc, type(np.sum), pathlib.PurePath),
    *(range, re.Pattern, slice, classmethod, property, staticmethod, types.BuiltinFunctionType),
    *(types.CodeType, types.GenericAlias, types.MethodType, types.UnionType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.EllipsisType, type(os.environ)),
    *(Imported, MethodCall, Replacement, Versioned),
)
_IMMUTABLE_NAMES = frozenset(
    {"torch.dtype", "torch.device", "torch.layout", "torch.memory_format", "_regex.Pattern"}
    | {"_collections._tuplegetter", "collections._tuplegetter", "typing._Final", "typing.TypeVar"}
)
# All that can change in these is a dict that they hold.
_HOLDERS = (functools.partial, types.MappingProxyType)
# A subclass of these, such as an enum, adds nothing that can change but attributes.
_SIMPLE_BASES = (int, float, str, bytes, types.SimpleNamespace)


class StateWatch:
    def __init__(self, trace: Trace, max_cost: int = _MAX_COST) -> None:
        with unobserved():
            sources = _Sources(trace, max_cost)
        self.is_complete = sources.is_complete and not trace.has_source_file
        self.has_shared_memory = any(map(_is_shared, trace.values))
        """Whether another process can change some of it."""
        self.has_changed = Watch(sources.found).has_changed


class _Sources(Visitor):
    """Finds what a `Watch` must compare for each value of a trace. The digest has passed over the
    inside of plain data and tables in native code, so this goes into them."""

    def __init__(self, trace: Trace, max_cost: int) -> None:
        super().__init__()
        self.found: list[Any] = [vars(os.environ)["_data"], environment.process_state]
        self.is_complete = True
        self._max_cost, self._frozen = max_cost, trace.frozen_tables
        self._partly_read = trace.partly_read
        self._file_holders = {id(it.holder) for it in trace.files}
        self._cost = self._sampled = self._sampled_tensors = 0
        for owner, key in {(id(owner), key): (owner, key) for owner, key in trace.lookups}.values():
            self.found += _lookups(owner, key)
        self._large = collections.deque[Any]()
        inside = []
        # What the digest has met itself is most likely a setting, and so comes before its inside.
        for value in trace.values:
            if id(value) in self._partly_read:
                # Its other attributes may lead to a model, which changes all the time.
                self._attributes(value)
            else:
                inside += [part for _, part in self.enter("", value) or ()]
        self.visit(*inside)
        while self._large:
            self.visit(self._large.popleft(), label="large")

    def enter(self, label: str, value: Any) -> data.Items | None:
        if type(value) in data.SCALARS:
            return None
        if self._sampled >= _MAX_SAMPLED_OBJECTS:
            self.is_complete = False
        elif label != "large" and _size_of(value) > _MAX_SETTINGS:
            self._large.append(value)
        elif self.is_new(value):
            return (("", part) for part in self._watch(value))
        return None

    def note(self, remark: Remark) -> None:
        self.is_complete = False

    def _watch(self, value: Any) -> Iterable[Any]:
        """Watch the value itself, and return the parts that the digest may not have met."""
        kind = class_of(value)
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, types.ModuleType):
            return () if origins.is_library_namespace(vars(value)) else self._entries(vars(value))
        if kind in data.CONTAINERS:
            return self._content(value)
        if kind is collections.OrderedDict and not (state := _state(value)):
            # Each torch module has a dozen of these.
            self._entries(state)
            return self._content(value)
        names = lineage(kind)
        if hook := member_of(kind, "__potluck_fingerprint__"):
            self._add(_reading(value, lambda it: _frozen(hook.__get__(it, kind)())))
            return ()
        if issubclass(kind, _IMMUTABLE) or not _IMMUTABLE_NAMES.isdisjoint(names):
            return ()
        if id(value) in self._file_holders and not issubclass(kind, np.ndarray):
            # The caller checks the file's content. What is left to watch is whether it was closed.
            self._add(
                lambda: (getattr(value, "closed", None), "h5py.HLObject" in names and bool(value))
            )
            return ()
        if libraries.counts_by_type(names) or (
            is_generator(kind) and origins.is_library(kind.__module__)
        ):
            return ()
        if any(name.startswith("pandas.") for name in names):
            return self._pandas(value, names)
        return self._instance(value, names)

    def _add(self, source: object, cost: int = _COST_OF_A_CALL) -> bool:
        has_room = self._cost + cost <= self._max_cost and len(self.found) < _MAX_SOURCES
        if has_room:
            self.found.append(source)
            self._cost += cost
        self.is_complete &= has_room
        return has_room

    def _add_sample(self, source: object) -> None:
        self.is_complete = False
        self.found.append(source)
        self._sampled += 1

    def _entries(self, namespace: dict[Any, Any]) -> Iterable[Any]:
        """Watches which objects a namespace holds, without going into them."""
        if not self._add(namespace, 1 + len(namespace)):
            self._add_sample(namespace.__len__)
        return ()

    def _function(self, function: types.FunctionType) -> Iterable[Any]:
        cells = function.__closure__ or ()
        for cell in cells:
            self._add(functools.partial(getattr, cell, "cell_contents", None))
        if not origins.is_library_namespace(function.__globals__):
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._add(functools.partial(getattr, function, name))
            self._entries(vars(function))
        return ()

    def _class(self, cls: type) -> Iterable[Any]:
        if not cls.__flags__ & HEAP_TYPE:
            return ()
        if not origins.is_library(cls.__module__):
            self._add(functools.partial(getattr, cls, "__mro__"))
        # A class shows its dict only through a proxy.
        self._entries(gc.get_referents(vars(cls))[0])
        return cls.__bases__

    def _content(self, value: Any) -> Iterable[Any]:
        base = dict if issubclass(type(value), dict) else data.container_base(value)
        length = base.__len__(value)
        if base in (tuple, frozenset):
            is_watched = id(value) in self._frozen or self._cost + length <= self._max_cost
            self.is_complete &= is_watched
        elif base is list or (
            base is dict and (length < 2 or not isinstance(value, collections.OrderedDict))
        ):
            is_watched = self._add(value, 1 + length)
        else:
            in_order = data.container_base(value).__iter__
            is_watched = self._add(lambda: tuple(in_order(value)), _COST_OF_A_CALL + 2 * length)
            is_watched = is_watched and (base is not dict or self._add(value, length))
        if not is_watched:
            self._add_sample(functools.partial(base.__len__, value))
            if base is list:
                items = slice(None, None, length // _SAMPLED_ITEMS | 1)
                self._add_sample(lambda: tuple(list.__getitem__(value, items)))
        is_open = is_watched and id(value) not in self._frozen
        return (item for _, item in data.items(value)) if is_open else ()

    def _array(self, value: Any) -> Iterable[Any]:
        array = np.ndarray.view(value, np.ndarray)
        self._add(lambda: (value.shape, value.strides, value.dtype))
        if id(value) in self._file_holders:
            return ()
        if array.dtype.kind == "T":
            self.is_complete = False
        elif self._add(lambda: _all_items(array), _COST_OF_A_CALL + _size_of(array)):
            return array.ravel().tolist() if array.dtype.hasobject else ()
        elif not array.dtype.hasobject:
            self._add_sample(functools.partial(_some_items, array))
        return ()

    def _tensor(self, tensor: Any) -> None:
        def content() -> object:
            array = np.from_dlpack(tensor.detach())
            return array.dtype, array.shape, array.strides, _all_items(array)

        try:
            cost = _COST_OF_A_TENSOR + np.from_dlpack(tensor.detach()).nbytes // _BYTES_PER_COST
            is_readable = True
        except (BufferError, RuntimeError, TypeError):
            cost, is_readable = self._max_cost + 1, False
        if not self._add(content, cost):
            # torch counts the changes that it makes in place, but not those made through NumPy.
            self._add_sample(functools.partial(getattr, tensor, "_version", None))
            # Nor does it count those made through `.data`, as when averaged weights are swapped in.
            if is_readable and self._sampled_tensors < _MAX_SAMPLED_TENSORS:
                self._sampled_tensors += 1
                self._add_sample(lambda: _some_items(np.from_dlpack(tensor.detach())))

    def _pandas(self, value: Any, names: list[str]) -> Iterable[Any]:
        """pandas changes a frame's internals whenever it is read, so they are not watched. The
        columns' arrays are in the trace, and the frame's list of blocks shows a replaced column."""
        self.is_complete = False
        if "pandas.NDFrame" in names:
            self._add_sample(_reading(value, lambda it: (*it._mgr.blocks, *it._mgr.axes)))
        return ()

    def _instance(self, value: Any, names: list[str]) -> Iterator[Any]:
        kind = class_of(value)
        if issubclass(kind, np.ndarray):
            yield from self._array(value)
        elif "torch.Tensor" in names:
            self._tensor(value)
        elif issubclass(kind, data.CONTAINERS):
            yield from self._content(value)
        elif issubclass(kind, _HOLDERS) or "functools._lru_cache_wrapper" in names:
            self._referents(value)
        elif kind is bytearray:
            self._add(functools.partial(bytes, value), len(value) // _BYTES_PER_COST)
        elif "tokenizers.Tokenizer" in names:
            self._add_sample(lambda: len(value.get_added_tokens_decoder()))
        elif libraries.has_outside_state(names) or (
            has_hidden_state(kind) and not issubclass(kind, _SIMPLE_BASES)
        ):
            self.is_complete = False
            yield from gc.get_referents(value)[:_MAX_SETTINGS]
        if not issubclass(kind, np.memmap):
            yield from self._attributes(value)

    def _referents(self, value: Any) -> None:
        for held in gc.get_referents(value):
            if type(held) is dict:
                self._entries(held)

    def _attributes(self, value: Any) -> Iterator[Any]:
        kind = class_of(value)
        uncounted = libraries.uncounted(kind)
        for slot in slots(kind):
            self._add(_reading(value, slot.__get__))
        if kind.__dictoffset__:
            # Native code compares the class and the `__dict__` behind a weak reference. But a
            # config has another class for as long as a `ConfigWatch` is open.
            is_config = id(value) in self._partly_read or config_kinds.is_config_class(kind)
            if kind.__weakrefoffset__ and not is_config:
                self._add(weakref.ref(value))
            else:
                self._add(_reading(value, lambda it: (class_of(it), _state(it))))
            state = _state(value)
            if uncounted:
                self._add(state.__len__)
                for name in state.keys() - uncounted:
                    self._add(functools.partial(state.get, name, MISSING))
            else:
                self._entries(state)
        return (item for name, item in data.attributes(value).items() if name not in uncounted)


def _state(value: object) -> Any:
    """An instance's `__dict__`, got without running any code of its class."""
    return object.__getattribute__(value, "__dict__")


def _all_items(array: Any) -> bytes:
    if array.nbytes <= _MAX_COPIED_BYTES or array.dtype.hasobject:
        return bytes(array.tobytes())
    return digest_array(array.ravel("K").view(np.uint8))


def _some_items(array: Any) -> bytes:
    # The step is odd, so that the items do not all lie in one column or at one edge.
    step = array.size // _SAMPLED_ITEMS | 1
    return bytes(array.flat[step // 2 :: step].tobytes())


def _size_of(value: Any) -> int:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return int(value.nbytes) // _BYTES_PER_COST
    if issubclass(kind, loaded("torch", "Tensor") or ()):
        return _COST_OF_A_TENSOR
    return len(value) if kind in data.CONTAINERS else 0


def _reading(owner: Any, read: Callable[[Any], object]) -> Callable[[], object]:
    """Holds `owner` weakly if it can, so that a method's watch does not keep its instance alive."""
    try:
        reference = weakref.ref(owner)
    except TypeError:
        return functools.partial(read, owner)
    return lambda: read(reference())


def _lookups(owner: Any, key: Any) -> list[object]:
    """The sources that show a change to one entry or attribute."""
    kind = class_of(owner)
    if kind is dict or kind is types.ModuleType:
        return [functools.partial(dict.get, owner if kind is dict else vars(owner), key, MISSING)]
    if "wandb.Config" in lineage(kind):
        return [lambda: _state(owner)["_items"].get(key, MISSING)]
    classes = [*kind.__mro__, *(owner.__mro__ if issubclass(kind, type) else ())]
    spaces = [gc.get_referents(vars(it))[0] for it in classes if it.__flags__ & HEAP_TYPE]
    found: list[object] = [functools.partial(space.get, key, MISSING) for space in spaces]
    found += [_reading(owner, slot.__get__) for slot in slots(kind) if slot.__name__ == key]
    if kind.__dictoffset__ and not issubclass(kind, type):
        return [*found, _reading(owner, lambda it: (class_of(it), _state(it).get(key, MISSING)))]
    return [*found, _reading(owner, class_of)]


def _frozen(value: Any, depth: int = 4) -> object:
    """Short lists and dicts as tuples, which a `Watch` compares by their items."""
    if type(value) not in (tuple, list, dict) or len(value) > _MAX_SETTINGS or not depth:
        return value
    items = value.items() if type(value) is dict else value
    return type(value), *(_frozen(item, depth - 1) for item in items)


def _is_shared(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, loaded("torch", "Tensor") or ()):
        return bool(value.is_cpu and not value.is_sparse and value.is_shared())
    if issubclass(kind, np.ndarray):
        while isinstance(value.base, np.ndarray):
            value = value.base
        return _is_shared(value.base)
    shared_kinds = mmap.mmap, memoryview, ctypes.Array, ctypes._SimpleCData
    return issubclass(kind, shared_kinds) or str(kind.__module__).startswith("multiprocessing.")
