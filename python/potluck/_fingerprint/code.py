"""Functions, classes and modules: the user's by what they do, a library's by name and version."""

import builtins
import contextlib
import os
from types import CodeType, FunctionType, ModuleType
from typing import Any

from potluck._fingerprint import bytecode, configs, imports, origins, variables
from potluck._fingerprint.parts import Context, Parts, Uncounted, is_generator
from potluck._fingerprint.variables import Found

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
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def code_parts(code: CodeType) -> Parts:
    signature = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    # The names go into the label, where they cannot be mistaken for relative paths.
    yield repr((signature, names, code.co_code, getattr(code, "co_exceptiontable", b""))), None
    yield ".co_consts", bytecode.constants(code)


def name_of(value: Any) -> str | None:
    """The name of a function, a class or a module, by which it counts when its code does not."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        return str(vars(value).get("__name__"))
    if kind is FunctionType or issubclass(kind, type):
        is_named_by_library = origins.is_library(value.__module__)
        return (
            f"{value.__module__}.{value.__qualname__}"
            if is_named_by_library
            else value.__qualname__
        )
    return None


def is_own_name(label: str, name: str) -> bool:
    """Whether a label such as " -> helpers.decode" ends with the last word of `name`."""
    return label.endswith((f" {(word := name.rpartition('.')[2])}", f".{word}"))


def function_parts(context: Context, function: FunctionType) -> Parts:
    is_library = origins.is_library_namespace(function.__globals__)
    # A user's patch of a library function may bear the original's name.
    if is_library and origins.has_library_name(function):
        context.holds_environment |= function in (os.getenv, os.getenvb, os.path.expandvars)
        yield from _release(context, function.__qualname__, function.__module__)
        return
    code = function.__code__
    cells = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            cells[name] = cell.cell_contents
    if not context.skips_code or function.__defaults__ or function.__kwdefaults__:
        yield ".__defaults__", (function.__defaults__, function.__kwdefaults__)
    for name, value in list(vars(function).items()):
        yield f".{name}", value
    # A lambda has only its code for a name.
    if not context.is_searching and (not context.skips_code or code.co_name == "<lambda>"):
        yield ".__code__", code
    if is_library:
        yield from _release(context, ".__module__", function.__globals__["__name__"])
        for name, value in cells.items():
            yield f" -> {name}", value
        return
    context.functions.append(function)
    for read in bytecode.usage(code).reads:
        yield from _variable(context, function.__globals__ if read.is_global else cells, read)
    yield from imports.outside_parts(context, code, function.__globals__)


def class_parts(context: Context, cls: type) -> Parts:
    is_compiled = not cls.__flags__ & _HEAP_TYPE or cls.__flags__ & _IMMUTABLE_TYPE
    if is_compiled or origins.has_library_name(cls):
        yield from _release(context, cls.__qualname__, str(cls.__module__))
        if not is_compiled:
            yield from _library_class_entries(cls)
        return
    if not context.skips_code:
        yield f"class {cls.__name__}", None
    for name, value in list(vars(cls).items()):
        if name not in _CLASS_NOISE:
            yield f".{name}", value
    for base in (type(cls), *cls.__bases__):
        yield ".__bases__", base


def module_parts(context: Context, module: ModuleType) -> Parts:
    namespace = vars(module)
    if origins.is_library_namespace(namespace):
        yield from _release(context, ".__name__", namespace["__name__"])
        return
    for name in imports.public_names(namespace):
        yield f".{name}", namespace[name]


def _release(context: Context, label: str, module_name: str) -> Parts:
    if not context.skips_code:
        # Finding a release reads files, which a worker's search for generators can do without.
        yield label, None if context.is_searching else origins.release(module_name)


def _library_class_entries(cls: type) -> Parts:
    """The user's patches to a library's class, and the generators that its instances share."""
    for base in cls.__mro__:
        for name, value in list(vars(base).items()) if base.__flags__ & _HEAP_TYPE else ():
            function = value.__func__ if type(value) in (staticmethod, classmethod) else value
            if type(function) is FunctionType:
                if origins.is_users_function(function):
                    yield f".{name}", value
            elif is_generator(type(value)):
                yield f".{name}", Uncounted(value)


def _variable(context: Context, scope: dict[str, Any], read: bytecode.Read) -> Parts:
    name, lookups = read.name, context.trace.lookups
    if read.is_global:
        lookups.append((scope, name))
    if name not in scope:
        lookups.append((builtins, name))
        value = vars(builtins).get(name, variables.MISSING)
        if not (read.is_global and variables.is_setting(builtins, name, value)):
            return
    else:
        value = scope[name]
    yield from found_parts(context, variables.narrow(Found(name, name, value, read.steps), lookups))


def found_parts(context: Context, found: Found) -> Parts:
    """What counts of a value that the code has reached by name."""
    if found.name in bytecode.ENVIRONMENT_NAMES and found.value is vars(os).get(found.name):
        return  # The bytecode shows which variables are read.
    if variables.is_library_module(found.value):
        yield f" -> {found.path}", found.value
        if not (setting := variables.library_setting(found, context.trace.lookups)):
            return
        found = setting
    held = configs.held(found.name, found.value) if context.is_audited else found.value
    yield f" -> {found.path}", held
