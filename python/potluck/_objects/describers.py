"""Splits any object into the parts that decide how it behaves. Each class has one describer."""

import inspect
import os
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from potluck._objects import caches, code, data, imports, libraries, methods, origins
from potluck._objects.classes import class_of, has_hidden_state, lineage, slots
from potluck._objects.trace import Tracer, Versioned
from potluck._objects.traversal import UNREADABLE, Parts
from potluck._random.generators import is_generator

_BUFFERS = frozenset(
    {"builtins.bytearray", "builtins.memoryview", "array.array", "mmap.mmap", "_ctypes._CData"}
    | {"pyarrow.Buffer", "torch.Tensor"}
)
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__")

Describe = Callable[[Any], Parts]


class Describer:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._by_class: dict[type, Describe] = {}

    def parts(self, value: Any) -> Parts:
        yield from self.of_class(class_of(value))(value)

    def of_class(self, cls: type) -> Describe:
        if cls not in self._by_class:
            describe = _describer_of_code(cls)
            self._by_class[cls] = partial(describe, self._tracer) if describe else self._choose(cls)
        return self._by_class[cls]

    def _choose(self, cls: type) -> Describe:
        tracer, names = self._tracer, lineage(cls)
        instance = partial(Instance, tracer, cls)
        if describe := libraries.describer(names) or (_generator if is_generator(cls) else None):
            # A subclass of the user's own may add state.
            return instance(describe, not origins.is_library(cls.__module__))
        if issubclass(cls, np.ndarray) or _BUFFERS.intersection(names):
            return instance(tracer.elements, not issubclass(cls, np.memmap))
        if issubclass(cls, data.CONTAINERS):
            return instance(tracer.items)
        has_rules = any(name in libraries.UNCOUNTED for name in names)
        if has_hidden_state(cls) or (_library_pickles(cls) and not has_rules):
            return partial(_pickled, instance(None), has_hidden_state(cls))
        return instance(None)


def _describer_of_code(cls: type) -> Callable[[Tracer, Any], Parts] | None:
    """For the objects that are code, or that need more than their own state to be described."""
    if issubclass(cls, type):
        return code.class_parts
    if issubclass(cls, types.ModuleType):
        return code.module_parts
    if inspect.getattr_static(cls, "__potluck_fingerprint__", None):
        return _declared
    if issubclass(cls, types.BuiltinFunctionType):
        return code.builtin_parts
    if libraries.CONFIG_WRAPPERS.intersection(lineage(cls)):
        return _config_wrapper
    return _BY_EXACT_CLASS.get(cls)


class Instance:
    """Describes objects by their built-in content, their attributes and their class."""

    def __init__(
        self, tracer: Tracer, cls: type, content: Describe | None, has_attributes: bool = True
    ) -> None:
        self._tracer, self._content, self._has_attributes = tracer, content, has_attributes
        self._slots = slots(cls)
        self._uncounted = libraries.uncounted(cls) | tracer.left_out(cls)
        self._derived = libraries.derived(cls)
        self._is_users = origins.is_users_class(cls)
        self.is_plain_record = (
            (content is None or issubclass(cls, tuple))
            and has_attributes
            and not (self._uncounted or self._derived)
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
        yield ".__class__", class_of(value)

    def attributes(self, value: Any) -> Parts:
        tracer = self._tracer
        for name, item in data.attributes(value, self._slots).items():
            if name in self._uncounted:
                yield from tracer.uncounted(f".{name}", item)
            elif name in self._derived:
                yield from tracer.derived(f".{name}", item, self._derived[name])
            else:
                yield f".{name}", tracer.named(name, item) if self._is_users else item


def _pickled(instance: Instance, is_compiled: bool, value: Any) -> Parts:
    cls = class_of(value)
    yield ".__class__", cls
    module = cls.__module__
    try:
        parts = data.pickled_parts(value)
    except Exception:
        if is_compiled:
            yield UNREADABLE
        yield from instance.attributes(value)
        return
    if isinstance(parts, str):
        module = getattr(value, "__module__", None) or module
        yield parts, origins.release(str(module))
    else:
        yield from parts
    if not origins.is_library(module):
        # A library's base class may not pickle what the user's subclass adds.
        yield from instance.attributes(value)


def _library_pickles(cls: type) -> bool:
    return any(
        origins.is_library(base.__module__) and any(name in vars(base) for name in _PICKLING)
        for base in cls.__mro__[:-1]
    )


def _declared(tracer: Tracer, value: Any) -> Parts:
    """An object that says for itself what decides its behaviour."""
    yield ".__potluck_fingerprint__()", value.__potluck_fingerprint__()
    if not str(type(value).__module__).startswith("potluck."):
        tracer.trace.has_hidden_memory = True
        yield from tracer.uncounted("", [type(value), *data.attributes(value).values()])


def _config_wrapper(tracer: Tracer, config: Any) -> Parts:
    yield from tracer.derived("", vars(config), lambda _: dict(libraries.wrapped_entries(config)))
    yield ".__class__", class_of(config)
    if "_parent" not in tracer.left_out(class_of(config)):
        yield "._parent", vars(config).get("_parent")


def _generator(generator: Any) -> Parts:
    """A generator's state does not count, since Potluck seeds it for each sample."""
    yield ".bit_generator", type(getattr(generator, "bit_generator", None))


def _environment(tracer: Tracer, _: object) -> Parts:
    """Which variables count is decided once all the code has been reached."""
    tracer.holds_environment = True
    yield "os.environ", None


def _versioned(_: Tracer, value: Versioned) -> Parts:
    yield ".version", value.version
    yield "", value.subject


_BY_EXACT_CLASS: dict[type, Callable[[Tracer, Any], Parts]] = {
    types.FunctionType: code.function_parts,
    types.MethodType: methods.bound_parts,
    partial: code.partial_parts,
    types.CodeType: code.code_parts,
    type(os.environ): _environment,
    caches.LRU_CACHE: caches.lru_cache_parts,
    imports.Imported: imports.imported_parts,
    methods.MethodCall: methods.call_parts,
    Versioned: _versioned,
}
