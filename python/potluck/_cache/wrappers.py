"""What `potluck.cache` returns: a function or a dataset that stands for the user's own."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from potluck._cache import job
from potluck._cache.calls import Cache, CacheStats
from potluck._cache.disk import Options
from potluck._cache.identity import Identity, Inheritance
from potluck._cache.names import full_name, short_name
from potluck._native import default_cache_directory, digest_bytes
from potluck._objects.methods import MethodCall, narrowed
from potluck._objects.trace import Versioned
from potluck._samples import unwritten
from potluck._support.lazy import lazy

P = ParamSpec("P")
R = TypeVar("R")
_COPIED = ("__module__", "__name__", "__qualname__", "__doc__")


class _State:
    """All that a wrapper holds besides what it wraps. A pickle carries none of its handles."""

    def __init__(
        self,
        names: tuple[str, str],
        options: Options,
        record: int | None = None,
        inheritance: Inheritance | None = None,
    ) -> None:
        self._name, full = self._names = names
        self._options = options
        self._record = job.new_record(full) if record is None else record
        # As text, a script's path would pass for one that the function reads from.
        origin = int.from_bytes(digest_bytes(full.encode(errors="replace"))[:7], "little")
        self._version = None if options.version is None else (options.version, origin)
        self._cache: Cache | None = None
        self._by_instance: dict[int, Identity] = {}
        self._versioned: Versioned | None = None
        self.identity = Identity(self._name, self._version, inheritance)

    def __potluck_fingerprint__(self) -> tuple[()]:
        return ()

    def stand_in(self, wrapped: object) -> object:
        """What counts for the wrapper in the fingerprint of something that holds it."""
        if self._version and not (self._versioned and self._versioned.subject is wrapped):
            self._versioned = Versioned(self._version, wrapped)
        return self._versioned or wrapped

    def portable(self, subject: object) -> tuple[Any, ...]:
        """The arguments that make this state again in another process."""
        return self._names, self._options, self._record, self.identity.inheritance(subject)

    def cache(self) -> Cache:
        if self._cache is None or self._cache.process is not job.process:
            directory = self._options.directory or default_cache_directory()
            self._options = self._options._replace(directory=directory)
            self._cache = Cache(self._names, self._options, self._record)
        return self._cache

    def identity_of(self, instance: object) -> Identity | None:
        """The identity of a method on one instance, or None if the instance cannot have one."""
        if id(instance) not in self._by_instance:
            try:
                weakref.finalize(instance, self._by_instance.pop, id(instance), None)
            except TypeError:
                return None
            self._by_instance[id(instance)] = Identity(self._name, self._version)
        return self._by_instance[id(instance)]


class CachedFunction(Generic[P, R]):
    """A function whose results are kept on disk."""

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, function, _COPIED, updated=())
        self.__wrapped__ = function
        self._state = _State((short_name(function), full_name(function)), options)
        self._is_method = False

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        function, state = self.__wrapped__, self._state
        positional, named = _bind(function, args, kwargs) if kwargs else (args, None)
        call = state.cache().call
        if self._is_method and args and (identity := state.identity_of(args[0])):
            run = functools.partial(MethodType(function, args[0]), *args[1:], **kwargs)
            result: R = call(identity, MethodCall(function, args[0]), (*positional[1:], named), run)
        else:
            run = functools.partial(function, *args, **kwargs)
            result = call(state.identity, narrowed(function), (*positional, named), run)
        return result

    def stats(self) -> CacheStats:
        """A snapshot of the counters of this process and its loaders' workers."""
        return self._state.cache().stats()

    def __set_name__(self, owner: type, name: str) -> None:
        self._is_method = isinstance(self.__wrapped__, FunctionType) and (
            self.__wrapped__.__qualname__ == f"{owner.__qualname__}.{name}"
        )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        is_bound = isinstance(self.__wrapped__, MethodType | functools.partial)
        return MethodType(self, instance) if binds and not is_bound else self

    def __potluck_fingerprint__(self) -> tuple[object, ...]:
        return (self._state.stand_in(self.__wrapped__),)

    def __repr__(self) -> str:
        return f"potluck.cache({self.__wrapped__!r})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        state = vars(self) | {"_state": self._state.portable(narrowed(self.__wrapped__))}
        state.pop("_original", None)
        if _is_known_by_name(self):
            if not isinstance(self.__wrapped__, FunctionType):
                return str(state["__qualname__"])
            state["__wrapped__"] = self._original
        return object.__new__, (type(self),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _state=_State(*state["_state"]))

    @lazy
    def _original(self) -> FunctionType:
        """A copy of a decorated function, under a name that leads to the copy.

        The function's own name leads to this wrapper, so pickle would refuse it. Sending the
        wrapper by that name would not do either, because a Ray actor cannot import `__main__`.
        """
        old: Any = self.__wrapped__
        new = FunctionType(old.__code__, old.__globals__, None, old.__defaults__, old.__closure__)
        new.__kwdefaults__, new.__module__ = old.__kwdefaults__, old.__module__
        new.__qualname__ = f"{old.__qualname__}._original"
        vars(new).update(vars(old))
        return new


class CachedDataset(Generic[R]):
    """A dataset whose samples are kept on disk. Its attributes are those of the wrapped one."""

    __slots__ = ("__weakref__", "__wrapped__", "_state")
    __wrapped__: Any
    _state: _State

    def __init__(self, dataset: Any, options: Options) -> None:
        names = short_name(dataset), f"{full_name(dataset)}[]"
        self.__setstate__(((names, options), dataset))

    def __getitem__(self, index: Any) -> R:
        dataset, state = self.__wrapped__, self._state
        if isinstance(index, np.integer):
            index = int(index)
        run = functools.partial(MethodType(_sample_of, dataset), index)
        accepted = unwritten.thread.accepted
        batch = accepted if accepted and accepted.dataset is self else None
        sample: R = state.cache().call(state.identity, dataset, (index,), run, batch)
        return sample if batch else unwritten.written(sample)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def stats(self) -> CacheStats:
        """A snapshot of the counters of this process and its loaders' workers."""
        return self._state.cache().stats()

    def __getattr__(self, name: str) -> Any:
        # Special names stay behind: through `__getitems__`, a loader would go around the cache.
        if name.startswith("_"):
            raise AttributeError(f"a cached dataset has no attribute {name!r}")
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __potluck_fingerprint__(self) -> tuple[object, ...]:
        return (self._state.stand_in(self.__wrapped__),)

    def __repr__(self) -> str:
        return f"potluck.cache({self.__wrapped__!r})"

    def __getstate__(self) -> tuple[tuple[Any, ...], Any]:
        return self._state.portable(self.__wrapped__), self.__wrapped__

    def __setstate__(self, state: tuple[tuple[Any, ...], Any]) -> None:
        object.__setattr__(self, "_state", _State(*state[0]))
        object.__setattr__(self, "__wrapped__", state[1])


def _sample_of(dataset: Any, index: Any) -> Any:
    with unwritten.Accepted(dataset):
        return dataset[index]


def _bind(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any] | None]:
    """Make `f(x=1)` the same call as `f(1)`."""
    try:
        bound = _signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return args, kwargs
    return bound.args, bound.kwargs or None


_signatures = weakref.WeakKeyDictionary[Any, inspect.Signature]()


def _signature(function: Any) -> inspect.Signature:
    if function not in _signatures:
        _signatures[function] = inspect.signature(function, follow_wrapped=False)
    return _signatures[function]


def _is_known_by_name(wrapper: Any) -> bool:
    found: Any = sys.modules.get(wrapper.__module__)
    for step in vars(wrapper).get("__qualname__", "").split("."):
        found = getattr(found, step, None)
    return found is wrapper
