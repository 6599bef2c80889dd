"""A function's bytecode, in a form that is the same in every version of Python."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_LEFT_OUT = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME", "TO_BOOL"}
_RENAMED = {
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
_CALLS = {"CALL", "CALL_FUNCTION", "CALL_METHOD", "CALL_KW", "CALL_FUNCTION_KW"}
_EFFECTS = {"LOAD_GLOBAL": 1, "LOAD_ATTR": 0, "LOAD_METHOD": 0, "LOAD_SUPER_ATTR": -2}
VARIABLE_LOADS = {"LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST"}


class Operation(NamedTuple):
    name: str
    argument: Any
    """For a `CALL`, this is the number of arguments and the names of the keywords among them."""
    effect: int
    """The change in the stack's height, where a function that is to be called takes one place."""
    is_jump_target: bool = False


@functools.lru_cache(maxsize=4096)
def operations(code: CodeType) -> tuple[Operation, ...]:
    result: list[Operation] = []
    keywords: tuple[str, ...] = ()
    targets = set()
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if instruction.is_jump_target:
            targets.add(len(result))
        if name == "KW_NAMES":
            keywords = code.co_consts[instruction.arg or 0]
        elif name in _CALLS:
            if name.endswith("_KW"):
                keywords = result.pop().argument
            result.append(Operation("CALL", (argument, keywords), -argument))
            keywords = ()
        elif name in _FUSED:
            for half, variable in zip(_FUSED[name], argument, strict=True):
                result.append(_operation(code, half, variable, 1 if half == "LOAD_FAST" else -1))
        elif name == "BINARY_OP" and instruction.argrepr == "[]":
            result.append(Operation("BINARY_SUBSCR", None, -1))
        elif name not in _LEFT_OUT:
            effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
            effect = _EFFECTS.get(name, effect)
            result.append(_operation(code, _RENAMED.get(name, name), argument, effect))
    return tuple(op._replace(is_jump_target=at in targets) for at, op in enumerate(result))


def _operation(code: CodeType, name: str, argument: Any, effect: int) -> Operation:
    if name == "LOAD_FAST" and argument in code.co_cellvars + code.co_freevars:
        name = "LOAD_CLOSURE"
    return Operation(name, argument, effect)


def blocks(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the functions, lambdas, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from blocks(constant)


def consumer(ops: tuple[Operation, ...], at: int) -> tuple[int, int] | None:
    """The place of the operation that takes the value of `ops[at]`, and how many lie on top."""
    above = 0
    for end, op in enumerate(ops[at + 1 :], at + 1):
        # An operation that is not a load takes the value if nothing lies on it.
        is_load = op.effect == 1 and op.name.startswith(("LOAD_", "BUILD_"))
        if _breaks_counting(op):
            break
        if above + op.effect < 1 or not (above or is_load):
            return end, above
        above += op.effect
    return None


def before_values(ops: tuple[Operation, ...], at: int, count: int) -> int | None:
    """The place of the operation before those that push `count` values and end at `at`."""
    while count > 0 and at > 0 and not _breaks_counting(ops[at]):
        count -= ops[at].effect
        at -= 1
    return at if count == 0 else None


def _breaks_counting(op: Operation) -> bool:
    # A comprehension's function is called with its iterator, which the call does not count.
    moves = (
        "CALL_FUNCTION_EX",
        "GET_ITER",
        "GET_AITER",
        "FOR_ITER",
        "SWAP",
        "COPY",
        "DUP_",
        "ROT_",
    )
    return op.is_jump_target or "JUMP" in op.name or op.name.startswith(moves)
