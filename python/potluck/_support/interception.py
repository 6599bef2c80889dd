"""Replaces some of the libraries' functions for a while, to see how the user's code calls them.

Python's audit hooks would show some of the same calls. But a hook can never be removed, and slows
the whole program for good. Here the originals are back as soon as nobody listens, or at the end of
the batch if a worker reads a cached dataset directly.
"""

import contextlib
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any, Generic, TypeVar

from potluck._native import exchange

Function = Callable[..., Any]
"""A library's function, which takes the user's arguments."""
Alias = tuple[dict[str, Any], str]
"""A namespace, and a name under which it holds an intercepted function."""
Listener = TypeVar("Listener")

_lock = threading.RLock()
_all: list["Interception[Any]"] = []
_are_kept = False


class _Thread(threading.local):
    is_muted = False
    """Whether this thread's calls go unheard, because they are not the user's own."""


thread = _Thread()


@contextlib.contextmanager
def muted(is_muted: bool) -> Iterator[None]:
    before, thread.is_muted = thread.is_muted, is_muted
    try:
        yield
    finally:
        thread.is_muted = before


class Replacement:
    """Calls `handler(original, ...)`, and otherwise behaves like the original."""

    def __init__(self, original: Function, handler: Function, name: str) -> None:
        self.__wrapped__, self._handler, self._name = original, handler, name

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._handler(self.__wrapped__, *arguments, **options)

    def __get__(self, instance: object, _: type | None = None) -> Function:
        is_method = instance is not None and type(self.__wrapped__) is FunctionType
        return MethodType(self, instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self.__wrapped__)  # type: ignore[arg-type]

    # `shutil` looks functions up in sets, such as `os.supports_dir_fd`.
    def __eq__(self, other: object) -> bool:
        return original_of(other) is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


def original_of(value: Any) -> Any:
    return value.__wrapped__ if type(value) is Replacement else value


Change = tuple[Any, str, object, object]
"""A namespace or a class, a name in it, and the old and the new value."""


class Interception(Generic[Listener]):
    """Handlers that stand in for some functions for as long as there is a listener."""

    def __init__(self, handlers: dict[Function, list[str]]) -> None:
        """Each handler comes with the functions that it stands in for, such as "os:stat"."""
        self._handlers = {name: handler for handler, names in handlers.items() for name in names}
        self._listeners: list[tuple[int, Listener]] = []
        self._replacements: dict[int, Replacement] = {}
        # These are worked out again only when a module has been imported or a function patched.
        self._replacing: list[Change] = []
        self._restoring: list[Change] = []
        self._modules, self._is_in_place = 0, False
        self._restoring_aliases: list[Change] = []
        _all.append(self)

    def add(self, listener: Listener, aliases: Iterable[Alias] = ()) -> None:
        with _lock:
            is_first, self._is_in_place = not self._is_in_place, True
            self._listeners = [*self._listeners, (threading.get_ident(), listener)]
            if self._modules != len(sys.modules) or (is_first and not exchange(self._replacing)):
                self._replace_anew()
            for namespace, name in aliases:
                if replacement := self._replacements.get(id(function := namespace.get(name))):
                    namespace[name] = replacement
                    self._restoring_aliases.append((namespace, name, replacement, function))

    def remove(self, listener: Listener) -> None:
        with _lock:
            self._listeners = [it for it in self._listeners if it[1] is not listener]
            self._restore_if_unused()

    def listeners(self) -> list[Listener]:
        """This thread's listeners. If it has none, it may be a pool's thread that works for any
        other, so then all listeners are returned."""
        if not self._listeners or thread.is_muted:
            return []
        return self.own_listeners() or [listener for _, listener in self._listeners]

    def own_listeners(self) -> list[Listener]:
        here = None if thread.is_muted else threading.get_ident()
        return [listener for owner, listener in self._listeners if owner == here]

    def function_ids(self) -> set[int]:
        """The ids of the functions that are intercepted, in the modules that are imported."""
        return {id(function) for *_, function in self._places()}

    def _places(self) -> Iterator[tuple[str, Any, str, Function]]:
        """Each function's full name, its namespace or class, its name there, and the function."""
        for name in self._handlers:
            module, _, path = name.partition(":")
            *steps, key = path.split(".")
            owner = sys.modules.get(module)
            for step in steps:
                owner = getattr(owner, "__dict__", {}).get(step)
            if callable(function := original_of(getattr(owner, "__dict__", {}).get(key))):
                yield name, owner if isinstance(owner, type) else vars(owner), key, function

    def _replace_anew(self) -> None:
        self._modules, self._replacing = len(sys.modules), []
        for name, owner, key, function in self._places():
            if id(function) not in self._replacements:
                self._replacements[id(function)] = Replacement(function, self._handlers[name], name)
            self._replacing.append((owner, key, function, self._replacements[id(function)]))
        self._restoring = [(owner, key, new, old) for owner, key, old, new in self._replacing]
        exchange(self._replacing)

    def _restore_if_unused(self) -> None:
        if self._listeners:
            return
        if self._is_in_place and not _are_kept:
            exchange(self._restoring)
            self._is_in_place = False
        if self._restoring_aliases:
            exchange(self._restoring_aliases)
            self._restoring_aliases = []


def keep_replacements() -> None:
    """Leaves them in place until `restore_originals`, which saves time between calls that follow
    each other with no code of the user's in between."""
    global _are_kept
    _are_kept = True


def restore_originals() -> bool:
    """Returns whether the replacements were being kept."""
    global _are_kept
    with _lock:
        was_kept, _are_kept = _are_kept, False
        for interception in _all:
            interception._restore_if_unused()
    return was_kept


def cover_new_modules() -> None:
    """Call this after an import, since the importing code may go on to use the new module."""
    with _lock:
        for interception in _all:
            if interception._is_in_place:
                interception._replace_anew()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for interception in _all:
        interception._listeners = []
    restore_originals()


os.register_at_fork(after_in_child=_after_fork)
