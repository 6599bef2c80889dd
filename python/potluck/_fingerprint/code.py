"""Functions, classes and modules: the user's by what they do, a library's by name and version."""

import contextlib
import importlib.util
import os
import re
import sys
from types import CodeType, FunctionType, ModuleType

from potluck._fingerprint import bytecode, origins
from potluck._fingerprint.parts import LocalPath, Opaque, Parts

# Entries that do not affect behaviour, or that appear on first use.
_CLASS_NOISE = frozenset(
    {
        "__annotate__",
        "__annotate_func__",
        "__annotations__",
        "__annotations_cache__",
        "__dict__",
        "__doc__",
        "__firstlineno__",
        "__module__",
        "__orig_bases__",
        "__parameters__",
        "__slotnames__",
        "__weakref__",
        "_abc_impl",
        "_value2member_map_",
    }
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_EXTENSION = re.compile(r"\.\w+$")


def code_parts(code: CodeType) -> Parts:
    signature = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    # Apart from the plain data, because a variable's name is never a path.
    yield repr((signature, names, code.co_code, getattr(code, "co_exceptiontable", b""))), None
    yield ".co_consts", bytecode.constants(code)


def function_parts(function: FunctionType, local_extensions: set[str]) -> Parts:
    if origins.has_library_name(function) and not _wraps_user_code(function):
        yield function.__qualname__, origins.release(function.__module__)
        return
    code = function.__code__
    cells = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            cells[name] = cell.cell_contents
    yield ".__defaults__", (function.__defaults__, function.__kwdefaults__)
    for name, value in list(vars(function).items()):
        yield f".{name}", value
    if origins.is_library_namespace(function.__globals__):
        yield ".__module__", origins.release(function.__globals__["__name__"])
        yield ".__code__", code
        for name, value in cells.items():
            yield f" -> {name}", value
        return
    yield ".__code__", code
    usage = bytecode.usage(code)
    yield from _variables(function, usage, cells)
    yield from _imports(function, usage)
    if usage.names & {"environ", "getenv"}:
        yield " -> os.environ", [os.environ.get(name) for name in _settings(function, usage)]
    # A pattern like f"{index}.npy" names files in the working directory without naming any one.
    if any("/" not in text and extension(text) in local_extensions for text in usage.strings):
        yield LocalPath()


def extension(name: str) -> str | None:
    match = _EXTENSION.search(name)
    return match[0] if match else None


def class_parts(cls: type) -> Parts:
    compiled = not cls.__flags__ & _HEAP_TYPE or cls.__flags__ & _IMMUTABLE_TYPE
    if compiled or origins.has_library_name(cls):
        yield cls.__qualname__, origins.release(str(cls.__module__))
        return
    yield f"class {cls.__name__}", None
    yield ".__bases__", (type(cls), *cls.__bases__)
    for name, value in list(vars(cls).items()):
        if name not in _CLASS_NOISE:
            yield f".{name}", value


def module_parts(module: ModuleType) -> Parts:
    namespace = vars(module)
    if origins.is_library_namespace(namespace):
        yield ".__name__", origins.release(namespace["__name__"])
        return
    for name, value in list(namespace.items()):
        if not name.startswith("__") or name == "__getattr__":
            yield f".{name}", value


def _wraps_user_code(function: FunctionType) -> bool:
    """Whether this is the user's patch of a library function, under the original's name."""
    return not origins.is_library_namespace(function.__globals__)


def _variables(function: FunctionType, usage: bytecode.Usage, cells: dict[str, object]) -> Parts:
    for read in usage.reads:
        scope = function.__globals__ if read.is_global else cells
        if read.name not in scope:
            if read.is_global and read.name in ("globals", "eval", "exec"):
                yield Opaque(f"which calls {read.name}() and so may read anything")
            continue
        value = scope[read.name]
        if value is sys and read.steps[:1] == ((".", "argv"),):
            yield " -> sys.argv", sys.argv
        path, value = bytecode.narrow(value, read.steps)
        if value is not os.environ:
            yield f" -> {read.name}{path}", value
        else:
            yield " -> os.environ", [os.environ.get(name) for name in _settings(function, usage)]


def _settings(function: FunctionType, usage: bytecode.Usage) -> list[str]:
    """Every string at hand that could name an environment variable."""
    named = [function.__globals__.get(read.name) for read in usage.reads]
    return [name for name in (*usage.strings, *named) if type(name) is str and name.isidentifier()]


def _imports(function: FunctionType, usage: bytecode.Usage) -> Parts:
    for name, level in usage.imports:
        try:
            name = importlib.util.resolve_name(
                "." * level + name, function.__globals__.get("__package__")
            )
            module = sys.modules.get(name)
            # Finding a submodule would import its package.
            spec = None if module or "." in name else importlib.util.find_spec(name)
        except (ImportError, ValueError):
            continue
        if module and not origins.is_library(name):
            yield f" -> {name}", module
        elif spec and spec.has_location and not origins.is_installed(str(spec.origin)):
            yield f" -> {name}", origins.source_digest(spec.origin)
