"""A function's instructions, under names that are the same in every version of Python."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_LEFT_OUT = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME", "TO_BOOL"}
_RENAMED = {
    "CALL_FUNCTION": "CALL",
    "CALL_METHOD": "CALL",
    "LOAD_NAME": "LOAD_GLOBAL",
    "LOAD_FROM_DICT_OR_GLOBALS": "LOAD_GLOBAL",
    "LOAD_CLASSDEREF": "LOAD_DEREF",
    "LOAD_FROM_DICT_OR_DEREF": "LOAD_DEREF",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SUPER_ATTR": "LOAD_ATTR",
}
_FUSED = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
VARIABLE_LOADS = {"LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST"}


class Operation(NamedTuple):
    name: str
    argument: Any


@functools.lru_cache(maxsize=4096)
def operations(code: CodeType) -> tuple[Operation, ...]:
    result: list[Operation] = []
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if name in _FUSED:
            result += map(Operation, _FUSED[name], argument)
        elif name == "BINARY_OP" and instruction.argrepr == "[]":
            result.append(Operation("BINARY_SUBSCR", None))
        elif name not in _LEFT_OUT:
            result.append(Operation(_RENAMED.get(name, name), argument))
    # Some versions load a closure's cell as they load a variable, but that reads no value.
    cells = {Operation("LOAD_FAST", name) for name in code.co_cellvars + code.co_freevars}
    return tuple(op for op in result if op.name != "LOAD_FAST" or op not in cells)


def blocks(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the functions, lambdas, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from blocks(constant)
