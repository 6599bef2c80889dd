"""What a function does with a value right after it has loaded it."""

import functools
import re
from types import CodeType
from typing import Literal, NamedTuple

from potluck._fingerprint.operations import (
    VARIABLE_LOADS,
    Operation,
    before_values,
    blocks,
    consumer,
    operations,
)

# A local variable is known by its function and its name. Anything else is known by its name alone.
Name = str | tuple[CodeType, str]

_TESTS = ("IS_OP", "POP_TOP", "STORE_ATTR", "UNARY_NOT")
# Each field of such a template ends at a public attribute, as in "{0.args.crop:3}".
_ATTRIBUTE_TEMPLATE = re.compile(r"([^{}]|\{\w*(\.[a-zA-Z]\w*)+([:!][^{}]*)?\})*")


class Place(NamedTuple):
    """The result of one operation in a function's code, or in a block inside it."""

    code: CodeType
    ops: tuple[Operation, ...]
    at: int


class Use(NamedTuple):
    kind: Literal["attribute", "entry", "test", "assign", "store", "loop", "argument", "escape"]
    name: str = ""
    """The attribute or key, the local variable that is assigned, or the global that is called."""
    end: int = 0
    """The place of the operation that gives the result of a lookup or a call."""
    parameter: int | str = 0


@functools.lru_cache(maxsize=4096)
def loads(code: CodeType) -> list[tuple[Name, Place]]:
    """Each load of a variable, an attribute or a written key."""
    found: list[tuple[Name, Place]] = []
    for block in blocks(code):
        ops = operations(block)
        for at, op in enumerate(ops[:-1]):
            place = Place(code, ops, at)
            if op.name in ("LOAD_FAST", "LOAD_DEREF"):
                found.append(((code, op.argument), place))
            is_free = op.name == "LOAD_DEREF" and op.argument in code.co_freevars
            if is_free or op.name in ("LOAD_GLOBAL", "LOAD_ATTR", "IMPORT_FROM"):
                found.append((op.argument, place))
            elif op.name == "BINARY_SUBSCR" and _is_text(ops[at - 1]):
                found.append((ops[at - 1].argument, place))
    return found


def use_of(place: Place) -> Use:
    """Any use that is not recognised is an escape. A call is a use of `__call__`, and so on."""
    code, ops, at = place
    first, second, third = (ops[min(at + step, len(ops) - 1)] for step in (1, 2, 3))
    if first[:2] == ("LOAD_ATTR", "get"):
        call = consumer(ops, at + 2) if _is_text(second) else None
        if call and ops[call[0]].name == "CALL" and ops[call[0]].argument[0] == call[1] + 1:
            return Use("entry", second.argument, call[0])
    if first.name == "LOAD_ATTR":
        return Use("attribute", first.argument, at + 1)
    if first[:2] in (("COPY", 1), ("DUP_TOP", None)) and second.name == "LOAD_ATTR":
        return Use("attribute", second.argument, at + 2)
    if _is_text(first) and second.name == "BINARY_SUBSCR":
        return Use("entry", first.argument, at + 2)
    if first.name.startswith("POP_JUMP") or first.name in _TESTS:
        return Use("test")
    if first.name == "LOAD_CONST" and second.name == "IS_OP":
        return Use("test")
    if first.name == "CONTAINS_OP":
        key_at = before_values(ops, at, 1)
        return Use("test" if key_at is not None and _is_text(ops[key_at]) else "escape")
    if first.name in ("STORE_FAST", "STORE_DEREF") and first.argument not in code.co_freevars:
        return Use("assign", first.argument)
    if (first.name, second.name, third.name) == ("GET_ITER", "FOR_ITER", "STORE_FAST"):
        return Use("loop", third.argument)
    if first.name in VARIABLE_LOADS and second.name == "STORE_ATTR":
        is_on_self = code.co_varnames[:1] == (first.argument,)
        return Use("store", second.argument) if is_on_self else Use("escape")
    if _is_plain_getattr(place):
        return Use("test")
    return _as_operand(ops, at)


def _is_plain_getattr(place: Place) -> bool:
    """Whether this is the `return self[name]` of a `__getattr__`, whose callers write the name."""
    code, ops, at = place
    if code.co_name != "__getattr__" or code.co_argcount != 2:
        return False
    own, name = code.co_varnames[:2]
    lookup = [
        ("LOAD_FAST", own),
        ("LOAD_FAST", name),
        ("BINARY_SUBSCR", None),
        ("RETURN_VALUE", None),
    ]
    is_changed = any(op[:2] == ("STORE_FAST", name) for op in ops)
    return [op[:2] for op in ops[at : at + 4]] == lookup and not is_changed


def _as_operand(ops: tuple[Operation, ...], at: int) -> Use:
    if not (found := consumer(ops, at)):
        return Use("escape")
    end, above = found
    if ops[end].name == "BINARY_SUBSCR" and above == 1:
        return Use("attribute", "__getitem__", end)
    if ops[end].name in ("STORE_SUBSCR", "DELETE_SUBSCR") and above == 1:
        return Use("test")
    if ops[end].name != "CALL":
        return Use("escape")
    count, keywords = ops[end].argument
    if count == above:
        return Use("attribute", "__call__", end)
    position = count - 1 - above
    if (callee_at := before_values(ops, at, position + 1)) is None:
        return Use("escape")
    callee, template = ops[callee_at], ops[callee_at - 1]
    if callee[:2] == ("LOAD_ATTR", "format") and _is_text(template) and not callee.is_jump_target:
        return Use("test" if _ATTRIBUTE_TEMPLATE.fullmatch(template.argument) else "escape")
    if callee.name != "LOAD_GLOBAL":
        return Use("escape")
    keyword = position - (count - len(keywords))
    return Use("argument", callee.argument, end, position if keyword < 0 else keywords[keyword])


def use_by_builtin(use: Use, place: Place) -> Use:
    """What it amounts to that the value is an argument of a built-in function."""
    key = place.ops[place.at + 1]
    if use.name in ("getattr", "hasattr") and use.parameter == 0 and _is_text(key):
        is_written = (consumer(place.ops, place.at + 1) or (None,))[0] == use.end
        return Use("attribute", key.argument, use.end) if is_written else Use("escape")
    if use.name == "len":
        return Use("attribute", "__len__", use.end)
    return Use("test" if use.name in ("isinstance", "super") else "escape")


def _is_text(op: Operation) -> bool:
    return op.name == "LOAD_CONST" and type(op.argument) is str
