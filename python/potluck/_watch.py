"""Chooses the state near an object that can be checked for a change at every call or batch.

A fingerprint takes too long to repeat for each call. Comparing the addresses of a few hundred
objects does not, and it sees at once that a global or an attribute was assigned.
"""

import collections
import ctypes
import functools
import gc
import logging
import mmap
import operator
import os
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from potluck._fingerprint import origins
from potluck._native import Watch

# The nearest objects are watched, up to this many.
_MAX_OBJECTS = 1024
# What a check may cost, in comparisons of an address. Each takes a few nanoseconds.
_MAX_COST = 8192
_COST_OF_A_CALL = 16
# Of a longer list or a larger array only a few items are watched, which shows a shuffle or a
# rescaling. A longer dict or set is watched by its length alone.
_SAMPLED_ITEMS = 32
_MAX_CONTAINER = 2048
_MAX_ARRAY_BYTES = 1 << 16
# The parts of a longer container are more likely samples than settings, so they come last.
_MAX_SETTINGS = 64
_IMMUTABLE = (int, float, complex, str, bytes, type(None), range, np.generic, os.PathLike, CodeType)
# Generators change with every draw and loggers with every line, and neither is a setting.
_NOT_SETTINGS = (np.random.Generator, np.random.RandomState, logging.Filterer, logging.Manager)


class Reach:
    """What lies near `root`."""

    def __init__(self, root: object) -> None:
        search = _Search()
        near, far = collections.deque([root]), collections.deque[object]()
        # This holds the objects too, so that the address of a temporary one is not reused.
        seen: dict[int, object] = {}
        value: Any
        while (near or far) and len(seen) < _MAX_OBJECTS and search.cost < _MAX_COST:
            value = (near or far).popleft()
            if id(value) not in seen and not issubclass(type(value), (*_IMMUTABLE, *_NOT_SETTINGS)):
                seen[id(value)] = value
                is_long = type(value) in (list, tuple, dict, set) and len(value) > _MAX_SETTINGS
                (far if is_long else near).extend(search.visit(value))
        self.watch = Watch(search.sources)
        self.has_shared_memory = any(map(_is_shared, seen.values()))
        """Whether another process can change some of it."""


def _is_shared(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return value.is_cpu and not value.is_sparse and value.is_shared()
    if issubclass(kind, np.ndarray):
        while isinstance(value.base, np.ndarray):
            value = value.base
        return _is_shared(value.base)
    shared_kinds = mmap.mmap, memoryview, ctypes.Array, ctypes._SimpleCData
    return issubclass(kind, shared_kinds) or str(kind.__module__).startswith("multiprocessing.")


class _Search:
    def __init__(self) -> None:
        self.sources: list[Any] = []
        self.cost = 0

    def visit(self, value: Any) -> Iterable[Any]:
        """Watch the value itself, and return its parts."""
        kind = type(value)
        if kind is FunctionType:
            return self._function(value)
        if str(kind.__module__).startswith("potluck._cache"):
            return [getattr(value, "__wrapped__", None)]
        if str(kind.__module__).startswith("potluck.") or issubclass(kind, ModuleType):
            return ()
        if value is os.environ:
            self._add(vars(value)["_data"], len(value))
            return ()
        if kind is bytearray and len(value) <= _MAX_ARRAY_BYTES:
            self._add(functools.partial(bytes, value), _COST_OF_A_CALL + len(value) // 64)
            return ()
        if issubclass(kind, type):
            is_library = origins.is_library(value.__module__)
            # A class shows its dict only through a proxy.
            return () if is_library else (*gc.get_referents(vars(value)), *value.__bases__)
        if issubclass(kind, np.memmap):
            return ()
        if issubclass(kind, np.ndarray):
            self._array(np.ndarray.view(value, np.ndarray))
            return ()
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            # torch counts the changes that are made in place.
            self._add(functools.partial(getattr, value, "_version", None))
            return ()
        return [*self._attributes(value), *self._content(value)]

    def _add(self, source: object, cost: int = _COST_OF_A_CALL) -> None:
        self.sources.append(source)
        self.cost += cost

    def _array(self, array: Any) -> None:
        if array.nbytes <= _MAX_ARRAY_BYTES:
            self._add(array.tobytes, _COST_OF_A_CALL + array.nbytes // 64)
        else:
            # The step is odd, so that the items do not all lie in one column or at one edge.
            items = slice(
                array.size // (2 * _SAMPLED_ITEMS), None, array.size // _SAMPLED_ITEMS | 1
            )
            self._add(lambda: array.flat[items].tobytes(), 8 * _SAMPLED_ITEMS)

    def _attribute(self, owner: object, name: str) -> Any:
        self._add(functools.partial(getattr, owner, name, None))
        return getattr(owner, name, None)

    def _content(self, value: Any) -> Iterable[Any]:
        if type(value) is collections.deque and len(value) <= _MAX_CONTAINER:
            # A full deque keeps its length, and its items may be new objects at old addresses.
            items = list(value)
            self._add(lambda: len(value) == len(items) and all(map(operator.is_, value, items)))
            return items
        base: Any = next((b for b in (dict, list, set, tuple) if issubclass(type(value), b)), None)
        if base is None:
            # What a compiled object holds: the arguments of a partial, the results of an lru_cache.
            return gc.get_referents(value)[:_MAX_CONTAINER]
        length = base.__len__(value)
        if length > _MAX_CONTAINER:
            self._add(functools.partial(base.__len__, value))
            if base is list:
                self._add((value, length // _SAMPLED_ITEMS), 2 * _SAMPLED_ITEMS)
            return ()
        if base is set:
            self._add(lambda: hash(frozenset(value)), _COST_OF_A_CALL + length)
        elif base is not tuple:
            self._add(value, 1 + length)
        return list(dict.values(value) if base is dict else base.__iter__(value))

    def _attributes(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        yield kind
        if kind.__dictoffset__:
            yield getattr(value, "__dict__", None)
        for base in kind.__mro__:
            if "__slots__" in vars(base):
                slots = [s for s in vars(base).values() if type(s) is MemberDescriptorType]
                for slot in slots:
                    self._add(functools.partial(slot.__get__, value))

    def _function(self, function: FunctionType) -> Iterator[Any]:
        for cell in function.__closure__ or ():
            self._add(functools.partial(getattr, cell, "cell_contents", None))
        cells = [held for cell in function.__closure__ or () for held in gc.get_referents(cell)]
        yield from cells
        if origins.is_library_namespace(function.__globals__):
            return
        yield vars(function)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            yield self._attribute(function, name)
        names = list(dict.fromkeys(_names(function.__code__)))
        if not {"environ", "getenv", "expandvars"}.isdisjoint(names):
            yield os.environ
        # The code's names are its globals, the modules that it imports, and their attributes.
        namespaces = [function.__globals__]
        found = [*cells, *map(sys.modules.get, names)]
        package = function.__globals__.get("__package__")
        found += [sys.modules.get(f"{package}.{name}") for name in names if package]
        for namespace in namespaces:
            for name in names:
                if name in namespace:
                    self._add(functools.partial(namespace.get, name))
                    found.append(namespace[name])
                    yield namespace[name]
            for module in (each for each in found if type(each) is ModuleType):
                is_new = all(vars(module) is not known for known in namespaces)
                if is_new and not origins.is_library_namespace(vars(module)):
                    namespaces.append(vars(module))
            found = []


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
