"""Sees the user's code read an entry of a config that the fingerprint has left out.

For the length of a `with` block, each config's class is replaced by a subclass that reports what
is looked up. The object stays the same, so it does not matter how the code has got hold of it.
Any use but a lookup by name counts as reading all entries, and gives the config its class back.
A config that is itself a class gets a subclass of its metaclass in the same way.
"""

import contextlib
import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Container, Mapping
from types import FrameType, MethodType
from typing import Any, TypeVar

from potluck._fingerprint import config_kinds
from potluck._fingerprint.config_kinds import ACCOUNTED_READERS, LOOKUPS, is_plain_class, is_wrapper
from potluck._fingerprint.configs import ConfigReads, PartialConfig
from potluck._native import set_class
from potluck._objects import classes
from potluck._objects.classes import class_of, member_of

# Python calls these without looking them up on the instance, and each shows every entry.
_OPERATORS = ["__eq__", "__ne__", "__iter__", "__reversed__", "__len__", "__or__", "__ror__"]
_OPERATORS += ["__repr__", "__str__", "__format__", "__ior__", "__dir__"]
_COPYING = ("__copy__", "__deepcopy__", "__getstate__", "__reduce__", "__reduce_ex__")
# These show no entry of a class. Its bases are watched too, or count in full.
_ABOUT_A_CLASS = {"__base__", "__bases__", "__flags__", "__module__", "__mro__", "__name__"}
_ABOUT_A_CLASS |= {"__qualname__", "_abc_impl"}

T = TypeVar("T")

_lock = threading.RLock()
_watches: dict[int, list[tuple["ConfigWatch", PartialConfig]]] = {}
"""For the id of each config, the watches that are open."""


class ConfigWatch:
    def __init__(self, configs: list[PartialConfig]) -> None:
        self._configs = configs
        self.reads: set[str] = set()
        """What was read and does not count yet, in the form of `ConfigReads`."""

    @property
    def risky_marks(self) -> set[str]:
        """The marks of the dicts and classes, which some code refuses while they are watched."""
        return {
            config.mark
            for config in self._configs
            if class_of(config.value) is dict or issubclass(type(config.value), type)
        }

    def run(self, call: Callable[[], T], count_errors: Callable[[T], int] = lambda _: 0) -> T:
        """Calls the user's code under the watch. It may raise, or have errors in its result.

        Some libraries refuse a subclass of `dict`, and Python refuses to mix some metaclasses. So
        code that fails is run again unwatched, and if it then does better, the dicts and classes
        count in full and are not watched again.
        """
        marks = self.risky_marks
        errors = math.inf
        with contextlib.suppress(*[Exception] if marks else []), self:
            result = call()
            if not (marks and (errors := count_errors(result))):
                return result
        result = call()
        if count_errors(result) < errors:
            self.reads |= marks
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
    whole: Container[int], names: Mapping[int, set[str]], reads: ConfigReads
) -> None:
    """A cached call that hits reads nothing, but the code around it depends on all that its key
    does: the objects whose ids are in `whole`, the `names` in others, and `reads`."""
    for key, pairs in list(_watches.items()):
        read = reads.union(names.get(key, ()))
        for watch, config in pairs:
            watch.reads |= {config.mark} if key in whole else read - config.names.counted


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


def _set_class(config: Any, cls: type) -> None:
    if type(config) is cls:
        return
    if issubclass(cls, type):
        set_class(config, cls)
        # The interpreter remembers what it has looked up in a class until something is assigned.
        type.__setattr__(config, "__doc__", type.__getattribute__(config, "__dict__")["__doc__"])
    elif class_of(config).__flags__ & classes.HEAP_TYPE:
        object.__setattr__(config, "__class__", cls)
    else:
        set_class(config, cls)


@functools.cache
def _observing_subclass(cls: Any) -> type:
    with classes.unobserved():
        metaclass = class_of(cls)
        namespace = {"__slots__": (), "__module__": cls.__module__}
        namespace["__qualname__"] = cls.__qualname__
        namespace |= _methods_for_classes(cls) if issubclass(cls, type) else _methods(cls)
        # Code may look an entry up in `type(config)`.
        kind = _observing_subclass(metaclass) if is_plain_class(cls) else metaclass
        subclass: type = metaclass.__new__(kind, cls.__name__, (cls,), namespace)
    classes.observing_subclasses[id(subclass)] = subclass
    return subclass


def _methods(cls: Any) -> dict[str, object]:
    methods = {
        "__hash__": cls.__hash__,
        "__getattribute__": _observed_attributes(cls),
        # Code may make another config of the same kind, as in `type(config)(size=1)`.
        "__new__": lambda _, *arguments, **options: cls(*arguments, **options),
    }
    # A plain class's own lookups go through its attributes. What a sample assigns must count, or
    # nobody would see that making one changes the dataset.
    by_name = ("__setattr__", "__delattr__") if is_plain_class(cls) else LOOKUPS
    for name in filter(functools.partial(member_of, cls), (*by_name, *_OPERATORS)):
        methods[name] = _observed_method(cls, name)
    if member_of(cls, "__len__") and not member_of(cls, "__bool__"):
        # The fingerprint covers whether a config is empty, so testing for that reads no entry.
        methods["__bool__"] = lambda config: cls.__len__(config) > 0
    return methods


def _observed_method(cls: type, name: str) -> Callable[..., Any]:
    def method(config: object, /, *arguments: Any, **options: Any) -> Any:
        if name in _OPERATORS:
            _note_other_use(config)
        elif name != "__getattr__":  # `__getattribute__` has been asked for the name before.
            _note_lookup(config, next(iter([*arguments, *options.values()]), None))
        return type.__getattribute__(cls, name)(config, *arguments, **options)

    return method


def _observed_attributes(cls: Any) -> Callable[[object, str], Any]:
    shows_all = config_kinds.shows_all(cls)
    has_readers = any(name.partition(".")[0] in ACCOUNTED_READERS for name in classes.lineage(cls))
    harmless = () if is_plain_class(cls) else (*LOOKUPS, "__setattr__", "__setitem__")
    has_private_state, get = is_wrapper(cls), cls.__getattribute__

    def get_attribute(config: object, name: str) -> Any:
        if name == "__class__":
            return cls
        # OmegaConf and wandb go through these for a lookup, or to resolve an interpolation.
        is_private = name.startswith(("_", "resolve_")) and name not in _COPYING
        is_internal = has_private_state and is_private
        is_internal = is_internal or (has_readers and _is_accounted(sys._getframe(1)))
        if not (is_internal or name in harmless):
            if name in shows_all or name.startswith("__"):
                _note_other_use(config)
            else:
                _note_lookup(config, name)
        found = get(config, name)
        # A class method gets the real class, which it may compare with another.
        is_of_class = type(found) is MethodType and found.__self__ is type(config)
        return MethodType(found.__func__, cls) if is_of_class else found

    return get_attribute


def _is_accounted(caller: FrameType | None) -> bool:
    """Whether it is one of the `ACCOUNTED_READERS`, and was called by way of the watch."""
    if caller is None:
        return False
    package = str(caller.f_globals.get("__name__")).partition(".")[0]
    if caller.f_code.co_name not in ACCOUNTED_READERS.get(package, ()):
        return False
    above = caller.f_back
    return (above is not None and above.f_globals is globals()) or _is_accounted(above)


def _methods_for_classes(metaclass: Any) -> dict[str, object]:
    """These get a class that is a config, or the subclass that one of its instances has."""

    def real(cls: Any) -> Any:
        is_subclass = id(cls) in classes.observing_subclasses
        return type.__getattribute__(cls, "__base__") if is_subclass else cls

    def get_attribute(cls: Any, name: str) -> Any:
        if name == "__class__":
            return metaclass
        if name in _ABOUT_A_CLASS:
            return type.__getattribute__(cls, name)
        config = real(cls)
        if name.startswith("__"):
            _note_other_use(config)
        else:
            _note_lookup(config, name)
        return type.__getattribute__(cls if name in _OPERATORS else config, name)

    def change(name: str) -> Callable[..., None]:
        def method(cls: Any, entry: str, *value: object) -> None:
            _note_lookup(real(cls), entry)
            getattr(metaclass, name)(real(cls), entry, *value)

        return method

    def call(cls: Any, /, *arguments: Any, **options: Any) -> Any:
        _note_other_use(real(cls))
        return metaclass.__call__(real(cls), *arguments, **options)

    def derive(_: type, name: str, bases: tuple[type, ...], *rest: Any, **options: Any) -> Any:
        for base in (bases := tuple(map(real, bases))):
            _note_other_use(base)
        return metaclass(name, bases, *rest, **options)

    changes = {name: change(name) for name in ("__setattr__", "__delattr__")}
    return {"__getattribute__": get_attribute, "__call__": call, "__new__": derive, **changes}


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
