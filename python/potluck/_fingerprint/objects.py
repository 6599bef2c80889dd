"""Splits any object into the parts that decide how it behaves."""

import contextlib
import copyreg
import inspect
import os
import struct
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from potluck._fingerprint import (
    caches,
    code,
    configs,
    environment,
    imports,
    libraries,
    methods,
    origins,
)
from potluck._fingerprint.arrays import Arrays, simplify_array
from potluck._fingerprint.parts import (
    UNREADABLE,
    Context,
    Parts,
    Uncounted,
    is_generator,
    key_label,
    lineage,
    loaded,
)
from potluck._fingerprint.tables import MAX_PLAIN_LENGTH, RowLayout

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


class Describer:
    def __init__(self, arrays: Arrays, context: Context) -> None:
        self._arrays = arrays
        self._context = context
        self._by_class: dict[type, Describe] = {}

    def parts(self, value: Any) -> Parts:
        yield from self._describe(type(value))(value)

    def row_reader(self, first: Any) -> RowLayout | Callable[[Any], object] | None:
        """How native code can read the instances of a class in a table, given the first one."""
        cls = type(first)
        if cls is np.ndarray:
            return simplify_array
        if cls is loaded("torch", "Tensor"):
            return self._arrays.simplify_tensor
        if cls is types.SimpleNamespace:
            return RowLayout.of(first, [])
        describe = self._describe(cls)
        if isinstance(describe, _Instance) and describe.is_plain_record:
            return RowLayout.of(first, slots(cls))
        return None

    def _describe(self, cls: type) -> Describe:
        if cls not in self._by_class:
            self._by_class[cls] = self._choose(cls)
        return self._by_class[cls]

    def _choose(self, cls: type) -> Describe:
        context = self._context
        if issubclass(cls, type):
            is_sample = self._arrays.mode == "content"
            return _class_name if is_sample else partial(code.class_parts, context)
        if issubclass(cls, types.ModuleType):
            return partial(code.module_parts, context)
        if inspect.getattr_static(cls, "__potluck_fingerprint__", None):
            return partial(_declared, context)
        if cls is types.FunctionType:
            return partial(code.function_parts, context)
        if cls is types.CodeType:
            return code.code_parts
        if cls is methods.MethodCall:
            return partial(methods.call_parts, context)
        if cls is imports.Imported:
            return partial(imports.imported_parts, context)
        if cls is type(os.environ):
            return partial(environment.held_parts, context)
        if issubclass(cls, types.BuiltinFunctionType):
            return partial(_builtin, context)
        names = lineage(cls)
        if "functools._lru_cache_wrapper" in names:
            return partial(caches.lru_cache_parts, context)
        if configs.WRAPPERS.intersection(names) and not context.is_searching:
            return partial(configs.wrapper_parts, context)
        if "PIL.Image" in names and self._arrays.mode == "content":
            return libraries.pixels
        instance = partial(_Instance, context, cls)
        for name in names:
            if describe := libraries.DESCRIBED.get(name):
                # A subclass of the user's own may add state.
                return instance(describe, not origins.is_library(cls.__module__))
        if is_generator(cls):
            return instance(_generator, not origins.is_library(cls.__module__))
        if issubclass(cls, np.ndarray):
            return instance(self._arrays.ndarray, not issubclass(cls, np.memmap))
        if "torch.Tensor" in names:
            return instance(self._arrays.tensor)
        if _BUFFERS.intersection(names):
            return instance(self._arrays.buffer)
        if issubclass(cls, dict):
            return instance(self._dict)
        if issubclass(cls, set | frozenset):
            return instance(self._set)
        if issubclass(cls, list | tuple | deque):
            return instance(self._sequence)
        has_rules = any(name in libraries.UNCOUNTED for name in names)
        if has_hidden_state(cls) or (_library_pickles(cls) and not has_rules):
            return _Pickled(context, cls)
        return instance(None)

    def _dict(self, mapping: Any) -> Parts:
        base: Any = OrderedDict if issubclass(type(mapping), OrderedDict) else dict
        pairs = base.items(mapping)
        if len(pairs) > MAX_PLAIN_LENGTH and self._context.reads_tables:
            yield "", dict(iter(pairs))
            return
        for key, item in self._snapshot(pairs, len(pairs)):
            yield ".keys()", key
            yield key_label(key), item

    def _sequence(self, sequence: Any) -> Parts:
        base: Any = next(it for it in (list, tuple, deque) if issubclass(type(sequence), it))
        items, length = base.__iter__(sequence), base.__len__(sequence)
        if length > MAX_PLAIN_LENGTH and self._context.reads_tables:
            yield "", list(items)
            return
        fields = getattr(type(sequence), "_fields", ())
        for position, item in enumerate(self._snapshot(items, length)):
            yield f".{fields[position]}" if len(fields) == length else f"[{position}]", item

    def _set(self, members: Any) -> Parts:
        is_long = len(members) > MAX_PLAIN_LENGTH and self._context.reads_tables
        if is_long and set(map(type, members)) in ({str}, {int}):
            yield "{...}", sorted(members)
            return
        # The walk sorts these by digest.
        for member in self._snapshot(members, len(members)):
            yield "{...}", member

    def _snapshot(self, items: Iterable[Any], length: int) -> Iterable[Any]:
        """A copy, which another thread cannot change meanwhile.

        A search gets a long container itself. Copying it would write to every item's reference
        count, and so a forked worker would copy all the pages that the items lie in.
        """
        return items if self._context.is_searching and length > MAX_PLAIN_LENGTH else list(items)


class _Instance:
    """Describes objects by their class, their built-in content and their attributes."""

    def __init__(
        self, context: Context, cls: type, content: Describe | None, attributes: bool = True
    ) -> None:
        names = lineage(cls)
        self._cls = cls
        self._content = content
        self._has_attributes = attributes
        self._slots = slots(cls)
        self._uncounted = libraries.uncounted(cls)
        if context.is_audited:
            self._uncounted |= libraries.last_draws(cls)
        self._converted = {
            key: convert
            for name in names
            for key, convert in libraries.CONVERTED.get(name, {}).items()
            if not context.is_searching
        }
        self._may_hold_config = context.is_audited and origins.is_users_class(cls)
        self.is_plain_record = (
            (content is None or issubclass(cls, tuple))
            and attributes
            and not (self._uncounted or self._converted)
        )
        """Whether an instance is no more than its attributes, and its items if it is a tuple."""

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
            elif self._may_hold_config and configs.may_hold(self._cls, name):
                item = configs.held(name, item)
            yield f".{name}", item


class _Pickled:
    """Describes objects by what they would hand to pickle, which leaves out their caches."""

    def __init__(self, context: Context, cls: type) -> None:
        self._instance = _Instance(context, cls, None)
        self._hidden = has_hidden_state(cls)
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


def _declared(context: Context, value: Any) -> Parts:
    yield ".__potluck_fingerprint__()", value.__potluck_fingerprint__()
    if str(type(value).__module__).startswith("potluck."):
        return
    context.trace.has_hidden_memory = True
    # Its generators are still seeded.
    attributes = _Instance(context, type(value), None).attributes(value)
    yield "", Uncounted([type(value), *(item for _, item in attributes)])


def _builtin(context: Context, function: Any) -> Parts:
    module = str(function.__module__)
    yield function.__qualname__, module if context.skips_code else origins.release(module)
    owner = function.__self__
    # pybind11 binds a plain function to a record of its own.
    if not any(mark in type(owner).__name__ for mark in ("PyCapsule", "pybind11")):
        yield ".__self__", owner


def _generator(generator: Any) -> Parts:
    yield ".bit_generator", type(getattr(generator, "bit_generator", None))


def slots(cls: type) -> list[Any]:
    return [
        member
        for base in cls.__mro__
        if "__slots__" in vars(base) or base.__name__ == "defaultdict"
        for member in vars(base).values()
        if type(member) is types.MemberDescriptorType
    ]


def has_hidden_state(cls: type) -> bool:
    """Whether instances are larger than their attributes explain, as extension types are."""
    pointers = len(slots(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return bool(cls.__itemsize__) or cls.__basicsize__ > object.__basicsize__ + pointers * _POINTER


def _library_pickles(cls: type) -> bool:
    return any(
        origins.is_library(base.__module__) and any(name in vars(base) for name in _PICKLING)
        for base in cls.__mro__[:-1]
    )
