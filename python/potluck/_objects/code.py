"""Functions, classes and modules: the user's by what they do, a library's by name and version."""

import builtins
import contextlib
import os
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from potluck._objects import bytecode, imports, origins, variables
from potluck._objects.classes import HEAP_TYPE, class_of
from potluck._objects.data import key_label
from potluck._objects.trace import Tracer
from potluck._objects.traversal import Parts
from potluck._objects.variables import Found
from potluck._random.generators import is_generator

# These entries do not affect behaviour, or they appear on first use.
_CLASS_NOISE = frozenset(
    {
        "__annotate__",
        "__annotate_func__",
        "__annotations__",
        "__annotations_cache__",
        "__classdictcell__",
        "__dict__",
        "__doc__",
        "__firstlineno__",
        "__module__",
        "__orig_bases__",
        "__parameters__",
        "__slotnames__",
        "__static_attributes__",
        "__weakref__",
        "_abc_impl",
        "_value2member_map_",
    }
)
_IMMUTABLE_TYPE = 1 << 8


def code_parts(_: Tracer, code: CodeType) -> Parts:
    signature = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    # The names go into the label, where they cannot be mistaken for relative paths.
    yield repr((signature, names, code.co_code, getattr(code, "co_exceptiontable", b""))), None
    yield ".co_consts", bytecode.constants(code)


def function_parts(tracer: Tracer, function: FunctionType) -> Parts:
    is_library = origins.is_library_namespace(function.__globals__)
    # A user's patch of a library function may bear the original's name.
    if is_library and origins.has_library_name(function):
        tracer.holds_environment |= function in (os.getenv, os.getenvb, os.path.expandvars)
        yield from _release(tracer, function.__qualname__, function.__module__)
        return
    code = function.__code__
    cells = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            cells[name] = cell.cell_contents
    yield from _defaults(tracer, function)
    for name, value in list(vars(function).items()):
        yield f".{name}", value
    if code.co_name == "<lambda>":
        # Even where a version stands for all code, only their code tells two lambdas apart.
        yield from tracer.derived(".__code__", None, lambda _: code)
    else:
        yield from tracer.code_fact(".__code__", lambda: code)
    if is_library:
        yield from _release(tracer, ".__module__", function.__globals__["__name__"])
        for name, value in cells.items():
            yield f" -> {name}", value
        return
    for read in bytecode.usage(code).reads:
        yield from _variable(tracer, function.__globals__ if read.is_global else cells, read)
    yield from imports.outside_parts(tracer, code, function.__globals__)


def partial_parts(tracer: Tracer, call: Any) -> Parts:
    tracer.trace.values += call.args, call.keywords
    yield ".func", call.func
    names = _parameters(call.func)
    for at, value in enumerate(call.args):
        yield f".args[{at}]", _argument(tracer, call.func, next(names, ""), value)
    for name, value in list(call.keywords.items()):
        yield f".keywords{key_label(name)}", _argument(tracer, call.func, name, value)


def class_parts(tracer: Tracer, cls: type) -> Parts:
    is_compiled = not cls.__flags__ & HEAP_TYPE or cls.__flags__ & _IMMUTABLE_TYPE
    if is_compiled or origins.has_library_name(cls):
        yield from _release(tracer, cls.__qualname__, str(cls.__module__))
        if not is_compiled:
            yield from _library_class_entries(tracer, cls)
        return
    yield from tracer.code_fact(f"class {cls.__name__}", lambda: None)
    for name, value in list(vars(cls).items()):
        if name not in _CLASS_NOISE:
            yield f".{name}", value
    for base in (class_of(cls), *cls.__bases__):
        yield ".__bases__", base


def module_parts(tracer: Tracer, module: ModuleType) -> Parts:
    namespace = vars(module)
    if origins.is_library_namespace(namespace):
        yield from _release(tracer, ".__name__", namespace["__name__"])
        return
    for name in imports.public_names(namespace):
        yield f".{name}", namespace[name]


def builtin_parts(tracer: Tracer, function: Any) -> Parts:
    yield function.__qualname__, str(function.__module__)
    yield from _release(tracer, "release", str(function.__module__))
    owner = function.__self__
    # pybind11 binds a plain function to a record of its own.
    if not any(mark in type(owner).__name__ for mark in ("PyCapsule", "pybind11")):
        yield ".__self__", owner


def _defaults(tracer: Tracer, function: FunctionType) -> Parts:
    defaults, by_name = function.__defaults__ or (), function.__kwdefaults__ or {}
    tracer.trace.values += filter(None, (defaults, by_name))
    names = reversed(list(_parameters(function)))
    for at, value in enumerate(reversed(defaults), 1):
        yield f".__defaults__[-{at}]", _argument(tracer, function, next(names, ""), value)
    for name, value in list(by_name.items()):
        yield f".__kwdefaults__{key_label(name)}", _argument(tracer, function, name, value)


def _parameters(function: object) -> Iterator[str]:
    """The names of those that can be given by position."""
    if type(function) is FunctionType:
        yield from function.__code__.co_varnames[: function.__code__.co_argcount]


def _argument(tracer: Tracer, function: Any, name: str, value: object) -> object:
    """An argument is like a variable only if the user's code gets it under that very name."""
    if type(function) is not FunctionType or not origins.is_users_function(function):
        return value
    code = function.__code__
    has_name = name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return tracer.named(name, value) if has_name else value


def _release(tracer: Tracer, label: str, module_name: str) -> Parts:
    return tracer.code_fact(label, lambda: origins.release(module_name))


def _library_class_entries(tracer: Tracer, cls: type) -> Parts:
    """The user's patches to a library's class, and the generators that its instances share."""
    for base in cls.__mro__:
        for name, value in list(vars(base).items()) if base.__flags__ & HEAP_TYPE else ():
            function = value.__func__ if type(value) in (staticmethod, classmethod) else value
            if type(function) is FunctionType:
                if origins.is_users_function(function):
                    yield f".{name}", value
            elif is_generator(type(value)):
                yield from tracer.uncounted(f".{name}", value)


def _variable(tracer: Tracer, scope: dict[str, Any], read: bytecode.Read) -> Parts:
    name, lookups = read.name, tracer.trace.lookups
    if read.is_global:
        lookups.append((scope, name))
    if name not in scope:
        lookups.append((builtins, name))
        value = vars(builtins).get(name, variables.MISSING)
        if not (read.is_global and variables.is_setting(builtins, name, value)):
            return
    else:
        value = scope[name]
    yield from found_parts(tracer, variables.narrow(Found(name, name, value, read.steps), lookups))


def found_parts(tracer: Tracer, found: Found) -> Parts:
    """What counts of a value that the code has reached by name."""
    if found.name in bytecode.ENVIRONMENT_NAMES and found.value is vars(os).get(found.name):
        return  # The bytecode shows which variables are read.
    if variables.is_library_module(found.value):
        yield f" -> {found.path}", found.value
        if not (setting := variables.library_setting(found, tracer.trace.lookups)):
            return
        found = setting
    yield f" -> {found.path}", tracer.named(found.name, found.value)
