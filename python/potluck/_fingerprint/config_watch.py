"""Sees the user's code read an entry of a config that the fingerprint has left out.

For the length of a `with` block, each config's class is replaced by a subclass that reports what
is looked up. The object stays the same, so it does not matter how the code has got hold of it.
Any use but a lookup by name counts as reading all entries, and gives the config its class back.
"""

import contextlib
import functools
import inspect
import math
import os
import threading
from collections.abc import Callable, Container, Iterable
from types import FunctionType
from typing import Any, TypeVar

from potluck._fingerprint.configs import LOOKUPS, ConfigReads, PartialConfig, is_wrapper
from potluck._native import set_class
from potluck._objects import classes, origins
from potluck._objects.classes import class_of, member_of

# Python calls these without looking them up on the instance, and each shows every entry.
_OPERATORS = ["__eq__", "__ne__", "__iter__", "__reversed__", "__len__", "__or__", "__ror__"]
_OPERATORS += ["__repr__", "__str__", "__format__", "__ior__", "__dir__"]
_COPYING = ("__copy__", "__deepcopy__", "__getstate__", "__reduce__", "__reduce_ex__")

T = TypeVar("T")

_lock = threading.RLock()
_watches: dict[int, list[tuple["ConfigWatch", PartialConfig]]] = {}
"""For the id of each config, the watches that are open."""


class ConfigWatch:
    def __init__(self, configs: list[PartialConfig]) -> None:
        self._configs = configs
        self.reads: set[str] = set()
        """What was read and does not count yet, in the form of `ConfigReads`."""

    def run(self, call: Callable[[], T], count_errors: Callable[[T], int] = lambda _: 0) -> T:
        """Calls the user's code under the watch. It may raise, or have errors in its result.

        Some libraries refuse a subclass of `dict`. So code that fails is run again unwatched, and
        if it then does better, the dicts count in full and are not watched again.
        """
        dicts = {config.mark for config in self._configs if class_of(config.value) is dict}
        errors = math.inf
        with contextlib.suppress(*[Exception] if dicts else []), self:
            result = call()
            if not (dicts and (errors := count_errors(result))):
                return result
        result = call()
        if count_errors(result) < errors:
            self.reads |= dicts
        return result

    def __enter__(self) -> "ConfigWatch":
        with _lock:
            for config in self._configs:
                _watches[id(config.value)] = [*_watches.get(id(config.value), ()), (self, config)]
                _set_class(config.value, _observing_subclass(class_of(config.value)))
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            for config in self._configs:
                others = [it for it in _watches.pop(id(config.value), ()) if it[0] is not self]
                if others:
                    _watches[id(config.value)] = others
                else:
                    _set_class(config.value, class_of(config.value))


def report_dependence(
    whole: Container[int], partial: Iterable[PartialConfig] = (), reads: ConfigReads = frozenset()
) -> None:
    """A cached call that hits reads nothing, but the code around it depends on all that its key
    does: the objects whose ids are in `whole`, the entries that count of `partial`, and `reads`."""
    for key, pairs in list(_watches.items()):
        names = reads.union(*(it.digested for it in partial if id(it.value) == key))
        for watch, config in pairs:
            watch.reads |= {config.mark} if key in whole else names - config.names.counted


def _note_lookup(config: object, name: object) -> None:
    if classes.thread.is_traversing:
        return
    for watch, partial in _watches.get(id(config), ()):
        if type(name) is not str or name not in partial.names.counted:
            # Code that computes one name will likely compute others, so all entries count.
            is_written = type(name) is str and name in partial.names.anywhere
            watch.reads.add(str(name) if is_written else partial.mark)


def _note_other_use(config: object) -> None:
    if classes.thread.is_traversing:
        return
    with _lock:
        for watch, partial in _watches.get(id(config), ()):
            watch.reads.add(partial.mark)
        # A copy or a pickle must be of the real class.
        _set_class(config, class_of(config))


def _set_class(config: object, cls: type) -> None:
    if type(config) is not cls and class_of(config).__flags__ & classes.HEAP_TYPE:
        object.__setattr__(config, "__class__", cls)
    elif type(config) is not cls:
        set_class(config, cls)


@functools.cache
def _observing_subclass(cls: Any) -> type:
    namespace = {
        "__slots__": (),
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__hash__": cls.__hash__,
        "__getattribute__": _observed_attributes(cls),
        # Code may make another config of the same kind, as in `type(config)(size=1)`.
        "__new__": lambda _, *arguments, **options: cls(*arguments, **options),
    }
    for name in filter(functools.partial(member_of, cls), (*LOOKUPS, *_OPERATORS)):
        namespace[name] = _observed_method(cls, name)
    if member_of(cls, "__len__") and not member_of(cls, "__bool__"):
        # The fingerprint covers whether a config is empty, so testing for that reads no entry.
        namespace["__bool__"] = lambda config: cls.__len__(config) > 0
    subclass: type = type(cls)(cls.__name__, (cls,), namespace)
    classes.observing_subclasses[id(subclass)] = subclass
    return subclass


def _observed_method(cls: type, name: str) -> Callable[..., Any]:
    def method(config: object, *arguments: Any, **options: Any) -> Any:
        if name not in LOOKUPS:
            _note_other_use(config)
        elif name != "__getattr__":  # `__getattribute__` has been asked for the name before.
            _note_lookup(config, next(iter([*arguments, *options.values()]), None))
        return getattr(cls, name)(config, *arguments, **options)

    return method


def _observed_attributes(cls: Any) -> Callable[[object, str], Any]:
    members = {name: it for base in reversed(cls.__mro__) for name, it in vars(base).items()}
    methods = {name for name, it in members.items() if hasattr(type(it), "__get__")}
    methods -= {slot.__name__ for slot in classes.slots(cls)}
    # A method of the user's gets the config as `self`, so what it reads is seen in turn.
    harmless = {*LOOKUPS, "__setattr__", "__setitem__"}
    harmless |= {name for name in methods if _is_users(members[name])}
    has_private_state = is_wrapper(cls)

    def get_attribute(config: object, name: str) -> Any:
        if name == "__class__":
            return cls
        # OmegaConf and wandb go through these for a lookup, or to resolve an interpolation.
        is_private = name.startswith(("_", "resolve_")) and name not in _COPYING
        is_internal = has_private_state and is_private
        if not (is_internal or name in harmless):
            if name in methods or name.startswith("__"):
                _note_other_use(config)
            else:
                _note_lookup(config, name)
        return cls.__getattribute__(config, name)

    return get_attribute


def _is_users(member: Any) -> bool:
    function = member.fget if type(member) is property else inspect.unwrap(member)
    return type(function) is FunctionType and origins.is_users_function(function)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
