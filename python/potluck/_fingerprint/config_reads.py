"""Decides which entries of a held config the user's code may read.

An entry counts if its name appears in the code that the walk has reached. That is enough only while
the config stays in such code, so it is followed by name through variables, attributes and calls.
If it goes anywhere else, all of it counts.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Literal, NamedTuple

from potluck._fingerprint import bytecode, configs
from potluck._fingerprint.operations import (
    VARIABLE_LOADS,
    Operation,
    before_values,
    blocks,
    consuming_call,
    operations,
)
from potluck._fingerprint.parts import Context, HeldConfig

_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")
# A dataclass names all of its fields in these methods, and no sample comes from them.
_BOILERPLATE = re.compile(r"__(repr|str|eq|lt|le|gt|ge|hash|setattr|delattr|annotate)__")
_REFLECTION = ("__dict__", "getattr", "vars")
_WORD = re.compile(r"\w+")
# Past this many, configs are taken for data and count in full.
_MAX_CONFIGS = 256

# A local variable is known by its code and its name. Anything else is known by its name alone.
_Holder = str | tuple[CodeType, str]


class _Use(NamedTuple):
    """What the code does with a value right after loading it."""

    kind: Literal["attribute", "entry", "test", "store", "argument", "escape"]
    name: _Holder = ""
    """The attribute that is read, the holder that it is stored in, or the function called."""
    parameter: int | str = 0


@dataclass
class _Config:
    path: str
    held: HeldConfig
    counted: set[object] = field(default_factory=set)
    is_whole: bool = False


class ConfigReads:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._configs: list[_Config] = []

    def postpone(self, path: str, held: HeldConfig) -> bool:
        """Keep a config until the code has been reached. False means that it must count now."""
        has_room = len(self._configs) < _MAX_CONFIGS
        if has_room:
            self._configs.append(_Config(path, held))
        return has_room

    def parts(self) -> Iterator[tuple[str, object]]:
        """The paths and values that count. Walking one may reach more code, which may read more."""
        while self._configs:
            code = _Code(self._context)
            parts = [part for config in self._configs for part in _new_parts(config, code)]
            if not parts:
                return
            yield from parts


def _new_parts(config: _Config, code: "_Code") -> Iterator[tuple[str, object]]:
    if config.is_whole:
        return
    value = config.held.value
    entries = configs.entries(value)
    if code.needs_whole(config.held, set(entries)):
        config.is_whole = True
        yield config.path, value
        return
    for key in sorted(code.words.intersection(entries) - config.counted):
        config.counted.add(key)
        yield config.path + configs.entry_label(value, key), configs.held(key, entries[key])


class _Code:
    """The reached code that may run while a sample is prepared."""

    def __init__(self, context: Context) -> None:
        self.words: set[str] = set()
        self._reads_any_attribute = False
        self._functions: dict[str, list[CodeType]] = defaultdict(list)
        self._uses: dict[_Holder, list[_Use]] = defaultdict(list)
        for code in context.code:
            if not _BOILERPLATE.fullmatch(code.co_name) and code.co_name not in _CONSTRUCTORS:
                self._add(code)
        # The dataset's own constructor has already run. One that the code names may run again.
        waiting = list(context.classes)
        while named := [cls for cls in waiting if cls.__name__ in self.words]:
            waiting = [cls for cls in waiting if cls.__name__ not in self.words]
            for cls in named:
                members = [vars(base).get(name) for base in cls.__mro__ for name in _CONSTRUCTORS]
                methods = [it.__func__ if type(it) is staticmethod else it for it in members]
                for code in (it.__code__ for it in methods if type(it) is FunctionType):
                    if code in context.code:
                        self._add(code)
                        self._functions[cls.__name__].append(code)

    def _add(self, code: CodeType) -> None:
        usage = bytecode.usage(code)
        self.words.update(usage.names, *map(_WORD.findall, usage.strings))
        for block in blocks(code):
            self._functions[block.co_name].append(block)
            for holder, use in _uses(block):
                self._uses[holder].append(use)
                if holder in ("self", (block, "self")) and use.name in _REFLECTION:
                    self._reads_any_attribute = True

    def needs_whole(self, held: HeldConfig, keys: set[object]) -> bool:
        if self._reads_any_attribute:
            return True
        pending: list[_Holder] = [held.holder]
        seen, is_read_by_name = set(pending), False
        while pending:
            for use in self._uses.get(pending.pop(), ()):
                is_read_by_name |= use.kind in ("attribute", "entry")
                holders = self._next_holders(use, type(held.value), keys)
                if holders is None:
                    return True
                pending += [holder for holder in holders if holder not in seen]
                seen.update(holders)
        return not is_read_by_name and not configs.is_only_config(held)

    def _next_holders(self, use: _Use, cls: type, keys: set[object]) -> list[_Holder] | None:
        """Where a use puts the config, or None if that is not known."""
        name = str(use.name)
        if use.kind == "escape":
            return None
        if use.kind == "store":
            return [use.name]
        if use.kind == "argument":
            found = [_parameter(code, use.parameter) for code in self._functions.get(name, ())]
            return [holder for holder in found if holder] if found and all(found) else None
        if use.kind == "attribute" and (hasattr(cls, name) and name not in keys):
            # A method or a property is handed the whole config.
            member = getattr(cls, name)
            code = getattr(getattr(member, "fget", member), "__code__", None)
            if code and code in self._functions.get(name, ()) and code.co_argcount:
                return [_variable(code, code.co_varnames[0])]
            return None if name == "__dict__" or hasattr(type(member), "__get__") else []
        return []


def _parameter(code: CodeType, parameter: int | str) -> _Holder | None:
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if isinstance(parameter, str):
        return _variable(code, parameter) if parameter in names else None
    position = parameter + (names[:1] in (("self",), ("cls",)))
    return _variable(code, names[position]) if position < code.co_argcount else None


def _variable(code: CodeType, name: str) -> _Holder:
    return name if name in code.co_cellvars else (code, name)


@functools.lru_cache(maxsize=4096)
def _uses(code: CodeType) -> list[tuple[_Holder, _Use]]:
    ops = operations(code)
    found = []
    for at, op in enumerate(ops[:-1]):
        holder: _Holder
        if op.name == "LOAD_FAST":
            holder = code, op.argument
        elif op.name in VARIABLE_LOADS | {"LOAD_ATTR", "IMPORT_FROM"}:
            holder = op.argument
        elif op.name == "BINARY_SUBSCR" and _is_text(ops[at - 1]):
            holder = ops[at - 1].argument
        elif op.name == "CALL" and (key := _key_of_lookup(ops, at)):
            holder = key
        else:
            continue
        found.append((holder, _use(code, ops, at)))
    return found


def _key_of_lookup(ops: tuple[Operation, ...], at: int) -> str | None:
    """The "key" in a call of `config.get("key", ...)` or `getattr(config, "key", ...)`."""
    count = ops[at].argument[0]
    callee_at = before_values(ops, at - 1, count)
    if callee_at is None or ops[callee_at].argument not in ("get", "getattr"):
        return None
    later_arguments = count - (1 if ops[callee_at].argument == "get" else 2)
    key_at = before_values(ops, at - 1, later_arguments)
    return str(ops[key_at].argument) if key_at and _is_text(ops[key_at]) else None


def _use(code: CodeType, ops: tuple[Operation, ...], at: int) -> _Use:
    first, second = ops[at + 1], ops[min(at + 2, len(ops) - 1)]
    if first.name == "LOAD_ATTR" and first.argument == "get" and _is_text(second):
        return _Use("entry") if consuming_call(ops, at + 2) else _Use("escape")
    if first.name == "LOAD_ATTR":
        return _Use("attribute", first.argument)
    if _is_text(first) and second.name in ("BINARY_SUBSCR", "STORE_SUBSCR"):
        return _Use("entry")
    if first.name.startswith("POP_JUMP") or first.name in ("STORE_ATTR", "POP_TOP", "UNARY_NOT"):
        return _Use("test")
    if first.name == "LOAD_CONST" and second.name == "IS_OP":
        return _Use("test")
    if first.name == "CONTAINS_OP":
        key_at = before_values(ops, at, 1)
        return _Use("entry" if key_at is not None and _is_text(ops[key_at]) else "escape")
    if first.name in ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL"):
        return _Use(
            "store", (code, first.argument) if first.name == "STORE_FAST" else first.argument
        )
    if first.name in VARIABLE_LOADS and second.name == "STORE_ATTR":
        return _Use("store", second.argument)
    use = _as_argument(ops, at)
    is_lookup = use.name in ("getattr", "hasattr") and use.parameter == 0 and _is_text(first)
    return _Use("entry") if is_lookup and consuming_call(ops, at + 1) else use


def _is_text(op: Operation) -> bool:
    return op.name == "LOAD_CONST" and type(op.argument) is str


def _as_argument(ops: tuple[Operation, ...], at: int) -> _Use:
    if not (call := consuming_call(ops, at)):
        return _Use("escape")
    (count, keywords), position = call[0].argument, call[1]
    callee_at = before_values(ops, at, position + 1)
    if callee_at is None or ops[callee_at].name not in VARIABLE_LOADS | {"LOAD_ATTR"}:
        return _Use("escape")
    keyword = position - (count - len(keywords))
    return _Use("argument", ops[callee_at].argument, position if keyword < 0 else keywords[keyword])
