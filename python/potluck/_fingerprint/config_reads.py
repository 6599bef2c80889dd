"""Decides which entries of a held config the user's code may read.

An entry counts if code that may run names it. That is enough only while the config, and every
object that leads to it, stays in such code. So all of them are followed through the code, and the
whole config counts as soon as one is used in a way that is not known to be harmless.
"""

import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any

from potluck._fingerprint import bytecode, configs, origins, uses
from potluck._fingerprint.imports import Imported
from potluck._fingerprint.methods import MethodCall
from potluck._fingerprint.parts import Context, HeldConfig, lineage
from potluck._fingerprint.uses import Name, Place

_CONSTRUCTORS = (".__init__", ".__post_init__", ".__new__")
# These run only if the code names them or lets their object go. A dataclass names every field in
# them, and a dataset often prints its config.
_DORMANT = re.compile(r"\.__(repr|str|eq|lt|le|gt|ge|hash|annotate|dataclass_fields)__")
# Code that names one of these can construct an object without naming its class.
_FINDS_CLASS = {"type", "__class__", "__init__", "__post_init__", "__new__"}
# Code that names one of these can reach a variable without loading it.
_FINDS_VARIABLES = {"locals", "vars", "f_locals", "__self__", "__closure__"}
_WORD = re.compile(r"\w+")
_LAST_NAME = re.compile(r'(?:\.|-> )(\w+)$|\["([^"]*)"\]$')
_FORMATTED = re.compile(r"\{[\w.]*\.(\w+)[:!}]")
# Past this many, configs are taken for data and count in full.
_MAX_CONFIGS = 256

# The objects that hold a value, by the value's id, each with the label that it gives the value.
_Holders = dict[int, list[tuple[Any, str]]]


@dataclass
class _Config:
    path: str
    held: HeldConfig
    counted: set[object] = field(default_factory=set)
    is_whole: bool = False


class _UnfollowableError(Exception):
    """The config, or an object that leads to it, goes where any entry may be read."""


class ConfigReads:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._configs: list[_Config] = []
        self._holders: _Holders = defaultdict(list)

    def note_holder(self, value: object, holder: object, label: str) -> None:
        """`holder` is None for the root. The caller keeps `value` alive."""
        self._holders[id(value)].append((holder, label))

    def postpone(self, path: str, held: HeldConfig) -> bool:
        """Keep a config until the code has been reached. False means that it must count now."""
        has_room = len(self._configs) < _MAX_CONFIGS
        if has_room:
            self._configs.append(_Config(path, held))
        return has_room

    def parts(self) -> Iterator[tuple[str, object, object]]:
        """The paths and values that count, each with the config that it is an entry of, if any.

        Walking one may reach more code, which may read more.
        """
        while self._configs:
            code = _Code(self._context, self._holders)
            parts = [part for config in self._configs for part in _new_parts(config, code)]
            if not parts:
                return
            yield from parts


def _new_parts(config: _Config, code: "_Code") -> Iterator[tuple[str, object, object]]:
    if config.is_whole:
        return
    value = config.held.value
    if _Search(code).needs_whole(config.held):
        config.is_whole = True
        yield config.path, value, None
        return
    entries = configs.entries(value)
    for key in sorted(code.words.intersection(entries) - config.counted):
        config.counted.add(key)
        yield config.path + configs.entry_label(value, key), configs.held(key, entries[key]), value


class _Code:
    """The reached code that may run while a sample is prepared."""

    def __init__(self, context: Context, holders: _Holders) -> None:
        self.holders = holders
        self.words: set[str] = set()
        self.formatted: set[str] = set()
        """The attributes that a template such as "{0.args}" turns into text."""
        self.loads: dict[Name, list[tuple[Place, dict[str, Any]]]] = defaultdict(list)
        """Where each name is loaded, with the globals of the code that loads it."""
        self.rebound: set[str] = set()
        self.finds_variables = False
        self._called: set[str] = set()
        for code in set(context.code).difference(it.__code__ for it in context.functions):
            self._add(code, {})
        waiting = set(context.functions)
        while running := {function for function in waiting if self._may_run(function)}:
            waiting -= running
            for function in running:
                self._add(function.__code__, function.__globals__)

    def _may_run(self, function: FunctionType) -> bool:
        """Whether anything leads to it but dormant methods, and constructors that have run."""
        # The search goes depth first, because a class may have very many instances.
        stack, seen = [self._leading_to(function, False)], set()
        while stack:
            if (step := next(stack[-1], None)) is None:
                stack.pop()
            elif step[0] is None:
                return True
            elif (id(step[0]), step[1]) not in seen:
                seen.add((id(step[0]), step[1]))
                stack.append(self._leading_to(*step))
        return False

    def _leading_to(self, value: Any, must_be_called: bool) -> Iterator[tuple[object, bool]]:
        """The holders that matter, each with whether it is a class that matters only if called."""
        if type(value) is FunctionType and _is_frozen_guard(value):
            return
        ignores_instances = must_be_called and not self._may_call(value)
        for holder, label in self.holders.get(id(value), ()):
            if not issubclass(type(holder), type):
                if not (ignores_instances and label.endswith("__class__")):
                    yield holder, False
            elif not _DORMANT.fullmatch(label) or label[1:] in self._called or _reads_more(value):
                yield holder, label in _CONSTRUCTORS or (must_be_called and label == ".__bases__")

    def _may_call(self, cls: Any) -> bool:
        """Whether the code may call a class of which it has only an instance."""
        members = (item for base in cls.__mro__ for item in vars(base).items())
        finders = {name for name, member in members if type(member) is classmethod}
        finders |= {"replace", "__replace__"} if is_dataclass(cls) else set()
        return not self._called.isdisjoint(finders | _FINDS_CLASS)

    def _add(self, code: CodeType, namespace: dict[str, Any]) -> None:
        usage, loads = bytecode.usage(code), uses.loads(code)
        names = {name for name, _ in loads if isinstance(name, str)}
        self.words.update(names, usage.strings, *map(_WORD.findall, usage.strings))
        self.formatted.update(*map(_FORMATTED.findall, usage.strings))
        self.rebound |= usage.assigned
        # A method that names itself calls its base's, which counts as part of the same class.
        self._called |= names.union(usage.strings) - {code.co_name}
        self.finds_variables |= bool(names & _FINDS_VARIABLES)
        for name, place in loads:
            self.loads[name].append((place, namespace))


def _reads_more(method: Any) -> bool:
    """Whether it reads more than its arguments, and so may find a config without their help."""
    function = inspect.unwrap(method)
    if type(function) is not FunctionType:
        return False
    usage = bytecode.usage(function.__code__)
    names = [it.name for it in usage.reads if not it.is_global or it.name in function.__globals__]
    return bool(usage.imports or set(names) - {"__class__"})


def _is_frozen_guard(function: FunctionType) -> bool:
    """Whether it is the `__setattr__` or `__delattr__` that a frozen dataclass is given."""
    code = function.__code__
    names = code.co_names + code.co_freevars
    return code.co_filename == "<string>" and "FrozenInstanceError" in names


class _Search:
    """Follows one config and the objects that lead to it, each known by its class."""

    def __init__(self, code: _Code) -> None:
        self._code = code
        self._pending: list[tuple[Place, dict[str, Any], type]] = []
        self._followed: set[tuple[object, type]] = set()
        self._by_name: dict[str, set[type]] = defaultdict(set)
        self._items: set[type] = set()
        """The classes of the objects that lie in lists and tuples."""

    def needs_whole(self, held: HeldConfig) -> bool:
        if self._code.finds_variables:
            return True
        is_read_by_name = False
        try:
            self._start_from(held.value)
            while self._pending:
                place, namespace, cls = self._pending.pop()
                is_lookup = self._step(place, namespace, cls)
                is_read_by_name |= is_lookup and cls is type(held.value)
        except _UnfollowableError:
            return True
        return not is_read_by_name and not configs.is_only_config(held)

    def _start_from(self, config: object) -> None:
        """Follow every name under which the code can find the config or one of its holders."""
        values, seen = [config], {id(config)}
        while values:
            value = values.pop()
            cls = type(value)
            self._follow_methods(cls)
            for holder, label in self._code.holders[id(value)]:
                kind = type(holder)
                if holder is None:
                    self._follow_held("dataset", cls)  # This is its name in a worker's info.
                elif kind is MethodType:
                    self._follow(_parameter(holder.__func__, 0), cls)
                elif _is_variable(holder, label):
                    self._follow_held(_last_name(label), cls)
                else:
                    if kind is list or kind is tuple:
                        self._items.add(cls)
                    else:
                        self._follow_held(_last_name(label), cls)
                    if id(holder) not in seen:
                        seen.add(id(holder))
                        values.append(holder)

    def _follow_held(self, name: str, cls: type) -> None:
        _require(name not in self._code.formatted)
        self._by_name[name].add(cls)
        self._follow(name, cls)

    def _follow(self, name: Name, cls: type) -> None:
        if (name, cls) not in self._followed:
            self._followed.add((name, cls))
            self._pending += [(*load, cls) for load in self._code.loads.get(name, ())]

    def _follow_methods(self, cls: type) -> None:
        if (cls, cls) in self._followed:
            return
        self._followed.add((cls, cls))
        _require(configs.is_transparent(cls))
        _require(all(_is_harmless_attribute(cls, name) for name in self._code.formatted))
        is_config = configs.is_config_class(cls)
        for base in cls.__mro__:
            for name, member in vars(base).items():
                # A library may call any method of a dataset or a transform, but none of a config.
                if is_config and not (name.startswith("__") or name in self._code.words):
                    continue
                for method in _methods(member):
                    if type(method) is FunctionType and origins.is_users_function(method):
                        is_container = is_config or issubclass(cls, list | tuple)
                        _require(not (is_container and _reads_through_super(method)))
                        self._follow(_parameter(method, 0), cls)
                    elif not origins.is_library(base.__module__):
                        _require(_is_inert(name, method))

    def _step(self, place: Place, namespace: dict[str, Any], cls: type) -> bool:
        """Follow one use of an instance of `cls`. Returns whether it is a lookup by name."""
        use = uses.use_of(place)
        if use.kind == "argument":
            _require(use.name not in self._code.rebound)
            if use.name not in namespace:
                use = uses.use_by_builtin(use, place)
        result = place._replace(at=use.end)
        if use.kind in ("attribute", "entry"):
            _require(use.kind == "entry" or _is_harmless_attribute(cls, use.name))
            # `loads` has the other lookups, but not those by `get()` and `getattr()`.
            for found in self._by_name.get(use.name, ()):
                if place.ops[use.end].name == "CALL":
                    self._pending.append((result, namespace, found))
            return True
        if use.kind == "assign":
            self._follow((place.code, use.name), cls)
        elif use.kind == "loop":
            _require(cls is list or cls is tuple)
            for item in self._items:
                self._follow((place.code, use.name), item)
        elif use.kind == "argument":
            callee = namespace[use.name]
            if issubclass(type(callee), type):
                self._follow_into_instance(callee, use.parameter, cls)
                self._pending.append((result, namespace, callee))
            else:
                self._follow(_parameter(callee, use.parameter), cls)
        else:
            _require(use.kind == "test")
        return False

    def _follow_into_instance(self, new: Any, parameter: int | str, cls: type) -> None:
        """Follow a constructor's argument. It may keep it in an attribute of the new instance."""
        is_plain = type(new) is type and all("__new__" not in vars(it) for it in new.__mro__[:-1])
        _require(is_plain and new.__setattr__ is object.__setattr__)
        name = _parameter(new.__init__, parameter + 1 if isinstance(parameter, int) else parameter)
        if ((new, name), cls) in self._followed:
            return
        self._followed.add(((new, name), cls))
        self._follow_methods(new)
        for place, namespace in self._code.loads.get(name, ()):
            if (use := uses.use_of(place)).kind == "store":
                _require(not hasattr(new, use.name) and configs.may_hold(new, use.name))
                self._follow_held(use.name, cls)
            else:
                self._pending.append((place, namespace, cls))


def _require(condition: object) -> None:
    if not condition:
        raise _UnfollowableError


def _is_variable(holder: Any, label: str) -> bool:
    """Whether only the user's code can find what is held, and only by its name."""
    if type(holder) is MethodCall:
        return label.startswith(" -> ")
    if type(holder) is Imported:
        return holder.member is not None
    is_function = type(holder) is FunctionType and origins.is_users_function(holder)
    return is_function and label.startswith(" -> ")


def _last_name(label: str) -> str:
    if not (match := _LAST_NAME.search(label)):
        raise _UnfollowableError
    return match[1] or match[2]


def _parameter(function: Any, parameter: int | str) -> Name:
    """The variable in which a function of the user's receives an argument."""
    _require(type(function) is FunctionType and origins.is_users_function(function))
    code = function.__code__
    if isinstance(parameter, int):
        _require(parameter < code.co_argcount)
        return code, code.co_varnames[parameter]
    end = code.co_argcount + code.co_kwonlyargcount
    _require(parameter in code.co_varnames[code.co_posonlyargcount : end])
    return code, parameter


def _methods(member: Any) -> list[object]:
    """What is handed the instance when this member of its class is used."""
    kind = type(member)
    if kind is property:
        return [it for it in (member.fget, member.fset, member.fdel) if it]
    if kind is functools.cached_property:
        return [member.func]
    is_torchs = kind is FunctionType and member.__globals__.get("__name__", "").startswith("torch.")
    if (is_torchs or "functools._lru_cache_wrapper" in lineage(kind)) and "__wrapped__" in vars(
        member
    ):
        return _methods(member.__wrapped__)
    is_bound = kind not in (staticmethod, classmethod, MemberDescriptorType, GetSetDescriptorType)
    return [member] if is_bound and hasattr(kind, "__get__") else []


def _is_inert(name: str, method: Any) -> bool:
    """Whether a library's function in a user's class is one of the usual, which read nothing."""
    is_lookup = name in ("__getattr__", "__setattr__", "__delattr__")
    if is_lookup and getattr(method, "__objclass__", None) is dict:
        return True
    is_generated = name in ("__getstate__", "__setstate__", "__replace__", "__init__")
    source = getattr(method, "__module__", None)
    return bool(_DORMANT.fullmatch(f".{name}")) or (
        is_generated and source in ("dataclasses", "typing")
    )


def _reads_through_super(method: FunctionType) -> bool:
    """`super()` hands a container to the methods of its base, and loads no variable to do so."""
    writes = ("__init__", "__post_init__", "__setattr__", "__delattr__", "__setitem__")
    return "super" in bytecode.usage(method.__code__).names and method.__name__ not in writes


def _is_harmless_attribute(cls: type, name: str) -> bool:
    """Whether using the attribute gives the instance to no code but methods that are followed."""
    base = next((base for base in cls.__mro__ if name in vars(base)), None)
    if base is None:
        # OmegaConf and wandb keep all of their entries in private attributes.
        is_private = name.startswith("_") and configs.WRAPPERS.intersection(lineage(cls))
        return not (is_private or name.startswith("__") or name == "get")
    if name in ("__dict__", "__class__"):
        return False
    if not (origins.is_library(base.__module__) and _methods(vars(base)[name])):
        return True
    is_dataset = "torch.Dataset" in lineage(cls) and name in ("__getitem__", "__len__")
    return is_dataset or name in ("__call__", "__init__", "forward")
