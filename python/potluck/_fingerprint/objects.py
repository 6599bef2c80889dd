"""Splits any object into the parts that decide how it behaves."""

import contextlib
import copyreg
import inspect
import random
import struct
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from potluck._fingerprint import code, libraries, origins
from potluck._fingerprint.arrays import Arrays
from potluck._fingerprint.parts import UNREADABLE, Parts, Uncounted, loaded

_BUFFERS = {
    "builtins.bytearray",
    "builtins.memoryview",
    "array.array",
    "mmap.mmap",
    "_ctypes._CData",
    "pyarrow.Buffer",
}
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__")
_POINTER = struct.calcsize("P")

Describe = Callable[[Any], Parts]


def is_generator(cls: type) -> bool:
    kinds = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
    # Through `type`, so that no metaclass of the user's has a say.
    return any(
        type.__subclasscheck__(kind, cls) for kind in (*kinds, loaded("torch", "Generator")) if kind
    )


class Describer:
    def __init__(self, arrays: Arrays, local_names: set[str]) -> None:
        self._arrays = arrays
        self._local_extensions = {found for name in local_names if (found := code.extension(name))}
        self._by_class: dict[type, Describe] = {}

    def parts(self, value: Any) -> Parts:
        cls = type(value)
        if cls not in self._by_class:
            self._by_class[cls] = self._choose(cls)
        yield from self._by_class[cls](value)

    def _choose(self, cls: type) -> Describe:
        if issubclass(cls, type):
            return _class_name if self._arrays.mode == "content" else code.class_parts
        if issubclass(cls, types.ModuleType):
            return code.module_parts
        if inspect.getattr_static(cls, "__potluck_fingerprint__", None):
            return _declared
        if cls is types.FunctionType:
            return lambda function: code.function_parts(function, self._local_extensions)
        if cls is types.CodeType:
            return code.code_parts
        if issubclass(cls, types.BuiltinFunctionType):
            return _builtin
        lineage = libraries.lineage(cls)
        if "PIL.Image" in lineage and self._arrays.mode == "content":
            return libraries.pixels
        for name in lineage:
            if describe := libraries.DESCRIBED.get(name):
                # A subclass of the user's own may add state.
                return _Instance(cls, describe, not origins.is_library(cls.__module__))
        if is_generator(cls):
            return _Instance(cls, _generator, not origins.is_library(cls.__module__))
        if issubclass(cls, np.ndarray):
            return _Instance(cls, self._arrays.ndarray, not issubclass(cls, np.memmap))
        if "torch.Tensor" in lineage:
            return _Instance(cls, self._arrays.tensor)
        if _BUFFERS.intersection(lineage):
            return _Instance(cls, self._arrays.buffer)
        if issubclass(cls, dict):
            return _Instance(cls, _dict)
        if issubclass(cls, set | frozenset):
            return _Instance(cls, _set)
        if issubclass(cls, list | tuple):
            return _Instance(cls, _sequence)
        tuned = any(name in libraries.UNCOUNTED for name in lineage)
        if _has_hidden_state(cls) or (_library_pickles(cls) and not tuned):
            return _Pickled(cls)
        return _Instance(cls, None)


class _Instance:
    """Describes objects by their class, their built-in content and their attributes."""

    def __init__(self, cls: type, content: Describe | None, attributes: bool = True) -> None:
        lineage = libraries.lineage(cls)
        self._content = content
        self._has_attributes = attributes
        self._slots = _slots(cls)
        self._uncounted = {key for name in lineage for key in libraries.UNCOUNTED.get(name, ())}
        self._converted = {
            key: convert
            for name in lineage
            for key, convert in libraries.CONVERTED.get(name, {}).items()
        }

    def __call__(self, value: Any) -> Parts:
        if self._content:
            try:
                yield from self._content(value)
            except Exception:
                yield UNREADABLE
        if self._has_attributes:
            yield from self.attributes(value)
        yield ".__class__", type(value)

    def attributes(self, value: Any) -> Iterator[tuple[str, Any]]:
        state = {}
        with contextlib.suppress(AttributeError):
            state.update(object.__getattribute__(value, "__dict__"))
        for slot in self._slots:
            with contextlib.suppress(AttributeError):
                state[slot.__name__] = slot.__get__(value)
        for name, item in sorted(state.items(), key=lambda entry: str(entry[0])):
            if name in self._uncounted:
                item = Uncounted(item)
            elif name in self._converted:
                item = self._converted[name](item)
            yield f".{name}", item


class _Pickled:
    """Describes objects by what they would hand to pickle, which leaves out their caches."""

    def __init__(self, cls: type) -> None:
        self._instance = _Instance(cls, None)
        self._hidden = _has_hidden_state(cls)
        self._is_library = origins.is_library(cls.__module__)

    def __call__(self, value: Any) -> Parts:
        cls = type(value)
        yield ".__class__", cls
        try:
            reducer = copyreg.dispatch_table.get(cls)
            recipe: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            if self._hidden:
                yield UNREADABLE
            yield from self._instance.attributes(value)
            return
        if isinstance(recipe, str):
            yield recipe, origins.release(str(getattr(value, "__module__", cls.__module__)))
            if not origins.is_library(getattr(value, "__module__", None) or cls.__module__):
                yield from self._instance.attributes(value)
            return
        build, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
        yield ".__reduce__()", (build, arguments, list(items or ()), list(pairs or ()))
        if type(state) is dict and all(type(name) is str for name in state):
            yield from ((f".{name}", state[name]) for name in sorted(state))
        else:
            yield ".__getstate__()", state
        if not self._is_library:
            # The recipe of a library's base class may not know what the user's subclass adds.
            yield from self._instance.attributes(value)


def _class_name(cls: type) -> Parts:
    """A sample counts by its data. Its class may be a copy, as in a Ray actor."""
    yield f"class {cls.__name__}", None


def _declared(value: Any) -> Parts:
    yield ".__potluck_fingerprint__()", value.__potluck_fingerprint__()
    # Its generators are still seeded.
    attributes = [item for _, item in _Instance(type(value), None).attributes(value)]
    yield "", Uncounted([type(value), *attributes])


def _builtin(function: Any) -> Parts:
    yield function.__qualname__, origins.release(str(function.__module__))
    owner = function.__self__
    # pybind11 binds a plain function to a record of its own.
    if not any(mark in type(owner).__name__ for mark in ("PyCapsule", "pybind11")):
        yield ".__self__", owner


def _generator(generator: Any) -> Parts:
    yield ".bit_generator", type(getattr(generator, "bit_generator", None))


def _dict(mapping: Any) -> Parts:
    ordered = loaded("collections", "OrderedDict")
    pairs = ordered.items(mapping) if isinstance(mapping, ordered) else dict.items(mapping)
    for key, item in list(pairs):
        yield ".keys()", key
        yield f"[{key!r}]" if type(key) is str else "[...]", item


def _sequence(sequence: Any) -> Parts:
    base: Any = list if issubclass(type(sequence), list) else tuple
    for position, item in enumerate(list(base.__iter__(sequence))):
        yield f"[{position}]", item


def _set(members: Iterable[object]) -> Parts:
    # The walk sorts these by digest.
    for member in list(members):
        yield "{...}", member


def _slots(cls: type) -> list[Any]:
    return [
        member
        for base in cls.__mro__
        if "__slots__" in vars(base) or base.__name__ == "defaultdict"
        for member in vars(base).values()
        if type(member) is types.MemberDescriptorType
    ]


def _has_hidden_state(cls: type) -> bool:
    """Whether instances are larger than their attributes explain, as extension types are."""
    pointers = len(_slots(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return bool(cls.__itemsize__) or cls.__basicsize__ > object.__basicsize__ + pointers * _POINTER


def _library_pickles(cls: type) -> bool:
    return any(
        origins.is_library(base.__module__) and any(name in vars(base) for name in _PICKLING)
        for base in cls.__mro__[:-1]
    )
