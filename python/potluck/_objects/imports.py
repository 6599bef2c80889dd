"""Modules that the user's code imports while it runs.

A module that has been imported counts by the values in it. One that has not counts by its source,
and by what that source imports in turn.
"""

import functools
import importlib.machinery
import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from potluck._native import digest_bytes
from potluck._objects import bytecode, origins, variables
from potluck._objects.trace import Tracer
from potluck._objects.traversal import Opaque, Parts

# Code that uses one of these reaches variables or code that it does not name.
_READS_ANYTHING = frozenset(
    {"__globals__", "__subclasses__", "exec_module", "f_globals", "run_module", "run_path"}
)


@dataclass(frozen=True)
class Imported:
    """Stands for a module, or for one member of it, that a function imports."""

    module: str
    member: str | None


def outside_parts(tracer: Tracer, code: CodeType, namespace: Mapping[str, Any]) -> Parts:
    """What the user's code takes from outside, other than through its variables."""
    usage = bytecode.usage(code)
    tracer.note_users_code(code)
    tracer.trace.strings += usage.strings
    if usage.computes_module_name:
        yield Opaque("which finds a module by a computed name and so may read anything")
    for name in sorted(usage.names & _READS_ANYTHING):
        yield Opaque(f"which uses {name} and so may read anything")
    for read in usage.reads:
        is_builtin = read.is_global and read.name not in namespace
        if is_builtin and read.name in ("globals", "eval", "exec"):
            yield Opaque(f"which calls {read.name}() and so may read anything")
    if (places := usage.command_line_words) != ():
        tracer.trace.lookups.append((sys, "argv"))
        tracer.trace.values.append(sys.argv)
        yield " -> sys.argv", [sys.argv[at:][:1] for at in places] if places else sys.argv
    for written, member in usage.imports:
        try:
            name = importlib.util.resolve_name(
                written or str(namespace.get("__name__")), namespace.get("__package__")
            )
        except ImportError:
            continue  # The same error awaits the code itself.
        yield f" -> {name}", _imported(tracer, name, member)
        if member is None and origins.is_library(name):
            yield from _library_settings(tracer, name, usage.names)


def imported_parts(tracer: Tracer, imported: Imported) -> Parts:
    name, member = imported.module, imported.member
    module, spec = sys.modules.get(name), _find(name)
    tracer.trace.lookups.append((sys.modules, name))
    if module is None and spec is None:
        yield "is missing", None
        return
    if origins.is_library(name) if module else spec and _is_library(spec):
        yield from tracer.code_fact("release", lambda: _release(name, spec))
        if member:
            yield from _library_settings(tracer, name, frozenset({member}))
        return
    if module:
        yield from _values(tracer, module, member)
    elif spec:
        yield from _source_parts(tracer, spec)
    if member and _find(f"{name}.{member}"):
        yield f".{member}", _imported(tracer, f"{name}.{member}", None)
    parent = name.rpartition(".")[0]
    if parent and parent not in sys.modules:
        # Importing a module runs its package's `__init__.py` first.
        yield f" -> {parent}", _imported(tracer, parent, None)


def is_users_source(name: str) -> bool:
    """Whether a module, which need not be imported yet, is missing or is the user's Python."""
    if module := sys.modules.get(name):
        return not (origins.is_library(name) or str(vars(module).get("__file__")).endswith(".so"))
    spec = _find(name)
    return spec is None or not (_is_library(spec) or str(spec.origin).endswith(".so"))


def module_of(value: Any) -> str:
    """The name of the module that a value is, stands for or comes from."""
    kind = type(value)
    if kind is Imported:
        return str(value.module)
    if issubclass(kind, ModuleType):
        return str(vars(value).get("__name__"))
    is_cython = str(kind.__module__).startswith("_cython")
    has_own = is_cython or issubclass(kind, (FunctionType, BuiltinFunctionType, type))
    return str(getattr(value if has_own else kind, "__module__", None) or "builtins")


def public_names(namespace: Mapping[str, object]) -> list[str]:
    return [name for name in list(namespace) if not name.startswith("__") or name == "__getattr__"]


def _imported(tracer: Tracer, name: str, member: str | None) -> object:
    return tracer.imports.setdefault((name, member), Imported(name, member))


def _find(name: str) -> ModuleSpec | None:
    """Like `importlib.util.find_spec`, which would import the packages above the module."""
    if name in sys.modules:
        spec = getattr(sys.modules[name], "__dict__", {}).get("__spec__")
        return spec if isinstance(spec, ModuleSpec) else None
    package, _, last = name.rpartition(".")
    if not package:
        return importlib.util.find_spec(name) if name else None
    above = _find(package)
    folders = list(above.submodule_search_locations or ()) if above else []
    if not (found := importlib.machinery.PathFinder.find_spec(last, folders)):
        return None
    spec = ModuleSpec(name, None, origin=found.origin)
    if found.submodule_search_locations is not None:
        spec.submodule_search_locations = list(found.submodule_search_locations)
    return spec


def _is_library(spec: ModuleSpec) -> bool:
    if spec.origin in ("built-in", "frozen"):
        return True
    places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    return all(map(origins.is_installed, places))


def _release(name: str, spec: ModuleSpec | None) -> object:
    """A library's version and source, found in a way that its import does not change."""
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return None
    return origins.installed_version(package), origins.library_source(spec.origin if spec else None)


def _library_settings(tracer: Tracer, name: str, used: frozenset[str]) -> Parts:
    if not (module := sys.modules.get(name)):
        return
    for member in sorted(used):
        tracer.trace.lookups.append((module, member))
        value = vars(module).get(member, variables.MISSING)
        # A library's constants are left out, since another job may not have imported it yet.
        can_change = name == "builtins" or type(value) in (dict, list) or type(value).__dictoffset__
        if can_change and variables.is_setting(module, member, value):
            yield f" -> {name}.{member}", tracer.named(member, value)


def _values(tracer: Tracer, module: ModuleType, member: str | None) -> Parts:
    namespace = vars(module)
    if member is None or (member not in namespace and "__getattr__" in namespace):
        tracer.trace.values.append(module)
        yield from ((f".{name}", namespace[name]) for name in public_names(namespace))
        return
    tracer.trace.lookups.append((module, member))
    if member in namespace:
        yield f".{member}", tracer.named(member, namespace[member])


def _source_parts(tracer: Tracer, spec: ModuleSpec) -> Parts:
    if spec.origin is None:
        return  # It is a package without an `__init__.py`.
    with open(spec.origin, "rb") as file:
        source = file.read()
    tracer.trace.has_source_file = True
    yield ".__file__", digest_bytes(source)
    if spec.origin.endswith(".py"):
        # The whole source counts, so `globals()` can show the module nothing that does not.
        namespace = {"__name__": spec.name, "__package__": spec.parent, "globals": globals}
        code = _compiled(source)
        yield from outside_parts(tracer, code, namespace)
        # The digest notices a relative path by its first component.
        yield ".__file__", [text.partition("/")[0] for text in bytecode.usage(code).strings]


@functools.lru_cache(maxsize=256)
def _compiled(source: bytes) -> CodeType:
    return compile(source, "<module>", "exec", dont_inherit=True)
