"""Which names a function reads from outside itself.

Only what is written side by side is recognised, as in `args.crop`. No value is followed through
variables or calls.
"""

import dis
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from potluck._objects.operations import VARIABLE_LOADS, Operation, blocks, operations

ENVIRONMENT_NAMES = frozenset({"environ", "environb", "getenv", "getenvb"})
_NAMED_LOADS = VARIABLE_LOADS | {"LOAD_ATTR"}
_TESTS = ("CONTAINS_OP", "UNARY_NOT")
_LOOKUP_METHODS = ("get", "pop", "setdefault")

# ("." , name) for an attribute, or ("[", key) for a constant subscript.
Step = tuple[str, Any]


class Read(NamedTuple):
    """A variable and what is done to it at once, as in `args.sizes["crop"]`."""

    is_global: bool
    name: str
    steps: tuple[Step, ...]


class Import(NamedTuple):
    module: str
    """The module's name as it is written, with any leading dots, or empty for the code's own."""
    member: str | None
    """The name after `from module import`, or None if the module itself is bound."""


@dataclass(frozen=True)
class Usage:
    reads: tuple[Read, ...]
    imports: tuple[Import, ...]
    names: frozenset[str]
    loaded: frozenset[str]
    """The names of the global variables and the attributes that it reads."""
    used_whole: frozenset[str]
    """The variables, attributes and keys whose value is used for more than a lookup in it."""
    asked_for_class: frozenset[str]
    """The variables and attributes that it gives to `type`."""
    strings: tuple[str, ...]
    command_line_words: tuple[int, ...] | None
    """The places in `sys.argv` that it reads by number, or None if it may read any."""
    computes_environment_name: bool
    """Whether it may read an environment variable whose name is not written in the lookup."""
    computes_module_name: bool
    """Whether it may find a module whose name is not written in the lookup."""
    hands_on_super: bool
    """Whether it uses `super()` for more than a lookup whose name is written."""


@functools.lru_cache(maxsize=4096)
def usage(code: CodeType) -> Usage:
    """Scan `code` and the functions, lambdas and comprehensions inside it."""
    reads, imports, names, strings = [], list[Import](), set[str](), []
    loaded, used_whole, words = set[str](), set[str](), list[Any]()
    copies: list[tuple[str, str]] = []
    asked_for_class = set[str]()
    computes_environment_name = computes_module_name = hands_on_super = False
    for block in blocks(code):
        names.update(block.co_names)
        strings += [os.fsdecode(it) for it in constants(block) if isinstance(it, str | bytes)]
        ops = operations(block)
        loaded.update(op.argument for op in ops if op.name in ("LOAD_GLOBAL", "LOAD_ATTR"))
        for at, op in enumerate(ops):
            name = _name_used_whole(ops, at)
            if name and op.name != "LOAD_CONST" and ops[at + 1].name == "STORE_FAST":
                copies.append((name, ops[at + 1].argument))
            elif name:
                used_whole.add(name)
            if op.name in ("LOAD_GLOBAL", "LOAD_DEREF"):
                reads.append(Read(op.name == "LOAD_GLOBAL", op.argument, steps(ops, at + 1)))
            if op == ("LOAD_GLOBAL", "super"):
                hands_on_super |= not _looks_up_in_super(ops, at)
            if op == ("LOAD_GLOBAL", "type"):
                *_, (_, last) = ops[at + 1], *steps(ops, at + 2)
                asked_for_class.add(str(last))
            if op.name in _NAMED_LOADS and op.argument == "argv":
                is_of_sys = op.name == "LOAD_ATTR" and ops[at - 1].argument == "sys"
                words.append(next(iter(steps(ops, at + 1)), (".", None))[1] if is_of_sys else None)
            if op.name == "IMPORT_NAME":
                imports += _imports(ops[at - 2].argument, op.argument, ops[at - 1].argument)
            elif op.name in _NAMED_LOADS and op.argument in ENVIRONMENT_NAMES:
                computes_environment_name |= _written_key(ops, at) is None
            elif op.name in _NAMED_LOADS and _finds_module(ops, at):
                key = _written_key(ops, at)
                if key and key.name == "LOAD_CONST" and not key.argument.startswith("."):
                    imports += _imports(0, key.argument, None)
                elif key and key.argument == "__name__":
                    imports.append(Import("", None))
                else:
                    computes_module_name = True
    # After `config = self.config`, the attribute is used as the local variable is.
    used_whole |= {name for name, local in copies if local in used_whole or local in dict(copies)}
    by_number = set(map(type, words)) == {int} if "argv" in names else True
    by_number &= names.isdisjoint({"parse_args", "parse_known_args"})
    return Usage(
        tuple(dict.fromkeys(reads)),
        tuple(dict.fromkeys(imports)),
        frozenset(names),
        frozenset(loaded),
        frozenset(used_whole),
        frozenset(asked_for_class),
        # Python 3.10 keeps the name of an inner function among the constants.
        tuple(text for text in strings if ".<locals>." not in text),
        tuple(words) if by_number else None,
        computes_environment_name or "expandvars" in names,
        computes_module_name,
        hands_on_super,
    )


@functools.lru_cache(maxsize=4096)
def _loaded_constants(code: CodeType) -> frozenset[int | None]:
    return frozenset(op.arg for op in dis.get_instructions(code) if op.opcode in dis.hasconst)


def constants(code: CodeType) -> tuple[object, ...]:
    """The constants that the code loads, which leaves out its docstring."""
    used = _loaded_constants(code)
    return tuple(value if at in used else None for at, value in enumerate(code.co_consts))


def steps(ops: tuple[Operation, ...], at: int) -> tuple[Step, ...]:
    """The attributes and constant subscripts that follow one another from `at` on."""
    found: list[Step] = []
    while at + 1 < len(ops):
        op, is_subscript = ops[at], ops[at + 1].name == "BINARY_SUBSCR"
        if op.name == "LOAD_ATTR":
            found.append((".", op.argument))
            at += 1
        elif op.name == "LOAD_CONST" and is_subscript and type(op.argument) in (str, int):
            found.append(("[", op.argument))
            at += 2
        else:
            break
    return tuple(found)


def _name_used_whole(ops: tuple[Operation, ...], at: int) -> str | None:
    """The name or key that `ops[at]` loads, unless its value is only tested or looked up in."""
    op = ops[at]
    is_key = op.name == "LOAD_CONST" and type(op.argument) is str
    if not (is_key or op.name in _NAMED_LOADS or op.name == "IMPORT_FROM"):
        return None
    # After a key comes the subscript, or the call of `get`, that gives its value.
    after = ops[at + 1 + is_key : at + 3 + is_key]
    is_test = any(it.name in _TESTS or it.name.startswith("POP_JUMP") for it in after[:1])
    is_test |= [it.name for it in after] == ["LOAD_CONST", "IS_OP"]
    return None if is_test or steps(ops, at + 1 + is_key) else str(op.argument)


def _looks_up_in_super(ops: tuple[Operation, ...], at: int) -> bool:
    """From Python 3.12 on, one instruction does both the call of `super` and the lookup."""
    while ops[at].name in VARIABLE_LOADS:
        at += 1
    lookup = ops[at + (ops[at].name == "CALL")]
    return lookup.name == "LOAD_ATTR" and lookup.argument != "__dict__"


def _imports(level: int, name: str, members: tuple[str, ...] | None) -> Iterator[Import]:
    if members:
        yield from (Import("." * level + name, None if it == "*" else it) for it in members)
    else:
        # `import a.b` binds `a`, through which the code reaches both modules.
        parts = name.split(".")
        yield from (Import(".".join(parts[: end + 1]), None) for end in range(len(parts)))


def _finds_module(ops: tuple[Operation, ...], at: int) -> bool:
    if ops[at].argument == "modules":
        return ops[at - 1].argument == "sys" and ops[at + 1].name != "CONTAINS_OP"
    return ops[at].argument in ("import_module", "__import__")


def _written_key(ops: tuple[Operation, ...], at: int) -> Operation | None:
    """For `environ["HOME"]` or `getenv(NAME, 0)`, where `ops[at]` loads `environ` or `getenv`, the
    load of the key. None if the key is anything but one string or one global variable."""
    key_at = at + 1
    if ops[key_at].name == "CONTAINS_OP":
        key_at, rest = at - 1 - (ops[at].name == "LOAD_ATTR"), [Operation("CALL", 1)]
    else:
        key_at += ops[key_at].name == "LOAD_ATTR" and ops[key_at].argument in _LOOKUP_METHODS
        rest = list(ops[key_at + 1 : key_at + 3])
    key = ops[key_at]
    if key.name not in ("LOAD_CONST", "LOAD_GLOBAL") or type(key.argument) is not str or not rest:
        return None
    has_default = rest[0].name in VARIABLE_LOADS | {"LOAD_CONST"} and len(rest) == 2
    end = rest[has_default]
    if end.name == "CALL":
        return key if end.argument == 1 + has_default else None
    return key if end.name == "BINARY_SUBSCR" and not has_default else None
