"""What a function's bytecode reads from outside itself."""

import dis
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from potluck._fingerprint.origins import is_library_namespace

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_PLAIN_LOOKUPS = [kind.__getattribute__ for kind in (object, type, ModuleType, SimpleNamespace)]
_MISSING = object()

# ("." , name) for an attribute, or ("[", key) for a constant subscript.
Step = tuple[str, Any]


@dataclass(frozen=True)
class Read:
    """A variable and what is done to it at once, as in `args.sizes["crop"]`."""

    is_global: bool
    name: str
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Usage:
    reads: tuple[Read, ...]
    imports: tuple[tuple[str, int], ...]
    """Modules that are imported inside the function, each with its count of leading dots."""
    names: frozenset[str]
    strings: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def usage(code: CodeType) -> Usage:
    """Scan `code` and the functions, lambdas and comprehensions inside it."""
    reads, imports, names, strings = [], [], set[str](), []
    for block in _blocks(code):
        names.update(block.co_names)
        strings += [constant for constant in constants(block) if isinstance(constant, str)]
        ops = [op for op in dis.get_instructions(block) if op.opname != "EXTENDED_ARG"]
        for at, op in enumerate(ops):
            if op.opname in _GLOBAL_LOADS or op.opname in _CELL_LOADS:
                reads.append(Read(op.opname in _GLOBAL_LOADS, op.argval, _steps(ops, at + 1)))
            elif op.opname == "IMPORT_NAME":
                level, members = ops[at - 2].argval, ops[at - 1].argval or ()
                imports.append((op.argval, level))
                if not members:  # `import a.b` binds `a`.
                    imports.append((op.argval.partition(".")[0], level))
                imports += [(f"{op.argval}.{member}".lstrip("."), level) for member in members]
    return Usage(tuple(dict.fromkeys(reads)), tuple(imports), frozenset(names), tuple(strings))


def constants(code: CodeType) -> tuple[object, ...]:
    """The constants that the code loads, which leaves out its docstring."""
    loaded = {op.arg for op in dis.get_instructions(code) if op.opcode in dis.hasconst}
    return tuple(value if at in loaded else None for at, value in enumerate(code.co_consts))


def narrow(value: object, steps: tuple[Step, ...]) -> tuple[str, object]:
    """Follow `steps` for as long as each is a plain lookup, which can see nothing else.

    Returns the path that was followed and the value at its end.
    """
    path = ""
    for kind, key in steps:
        if kind == ".":
            found = _stored_attribute(value, key)
        else:
            found = value.get(key, _MISSING) if type(value) is dict else _MISSING
        if found is _MISSING:
            break
        value = found
        path += f".{key}" if kind == "." else f"[{key!r}]"
    return path, value


def _stored_attribute(owner: object, name: str) -> object:
    cls = type(owner)
    # A library's module is not entered: its globals are caches as often as settings.
    if issubclass(cls, ModuleType) and is_library_namespace(vars(owner)):
        return _MISSING
    if inspect.getattr_static(cls, "__potluck_fingerprint__", None):
        return _MISSING
    if inspect.getattr_static(cls, "__getattribute__") not in _PLAIN_LOOKUPS:
        return _MISSING
    found = inspect.getattr_static(owner, name, _MISSING)
    on_class = issubclass(cls, type) or any(name in vars(base) for base in cls.__mro__)
    # A method or a property is handed the whole owner.
    return _MISSING if on_class and hasattr(type(found), "__get__") else found


def _blocks(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _blocks(constant)


def _steps(ops: list[dis.Instruction], at: int) -> tuple[Step, ...]:
    steps: list[Step] = []
    while at + 1 < len(ops):
        op, following = ops[at], ops[at + 1]
        subscript = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        if op.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append((".", op.argval))
            at += 1
        elif op.opname in _CONSTANT_LOADS and subscript and type(op.argval) in (str, int):
            steps.append(("[", op.argval))
            at += 2
        else:
            break
    return tuple(steps)
