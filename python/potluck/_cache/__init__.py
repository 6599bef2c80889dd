"""`potluck.cache`: results that are computed once for every epoch and job. See docs/cache.md."""

import functools
import inspect
import operator
import os
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from potluck import _native
from potluck._cache.disk import Options
from potluck._cache.wrappers import CachedDataset, CachedFunction
from potluck.errors import InvalidArgument

__all__ = ["CachedFunction", "cache", "checked_options"]

# A smaller number without a unit most likely means gigabytes.
_LEAST_BARE_LIMIT = 1 << 20

P = ParamSpec("P")
R = TypeVar("R")
T_co = TypeVar("T_co", covariant=True)
Limit = int | float | str | None
Directory = str | os.PathLike[str] | None
Version = str | int | None


class _Dataset(Protocol[T_co]):
    def __getitem__(self, index: Any, /) -> T_co: ...


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, R], /) -> CachedFunction[P, R]: ...
    @overload
    def __call__(self, dataset: _Dataset[R], /) -> CachedDataset[R]: ...


@overload
def cache(
    function_or_dataset: Callable[P, R],
    *,
    limit: Limit = None,
    directory: Directory = None,
    version: Version = None,
) -> CachedFunction[P, R]: ...
@overload
def cache(
    function_or_dataset: _Dataset[R],
    *,
    limit: Limit = None,
    directory: Directory = None,
    version: Version = None,
) -> CachedDataset[R]: ...
@overload
def cache(
    *, limit: Limit = None, directory: Directory = None, version: Version = None
) -> _Decorator: ...
def cache(
    function_or_dataset: Any = ...,
    *,
    limit: Limit = None,
    directory: Directory = None,
    version: Version = None,
) -> Any:
    """Keep the results of a deterministic function or dataset on disk, for every process.

    Args:
        function_or_dataset: What to cache. Without it, this returns a decorator.
        limit: The most that the directory may hold, as text such as `"50GB"` or in bytes.
        directory: Where the entries are kept.
        version: Counts in the place of the function's code, though never of its data. Hits are then
            no longer spot-checked. Change it whenever an edit to the code changes the results.
    """
    options = checked_options(limit, directory, version)
    wrap = functools.partial(_wrap, options)
    return wrap if function_or_dataset is ... else wrap(function_or_dataset)


def checked_options(limit: object, directory: object = None, version: object = None) -> Options:
    return Options(_directory(directory), _limit(limit), _version(version))


def _wrap(options: Options, subject: Any) -> Any:
    kind = type(subject)
    if isinstance(subject, staticmethod | classmethod):
        raise InvalidArgument(f"put @{kind.__name__} above @potluck.cache, not below it")
    if isinstance(subject, type) and hasattr(subject, "__getitem__"):
        raise InvalidArgument(f"potluck.cache takes a dataset, not the class {subject.__name__}")
    is_lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(test(subject) for test in is_lazy):
        raise InvalidArgument("potluck.cache cannot store what a generator or a coroutine yields")
    bases = {base.__name__ for base in kind.__mro__}
    if "IterableDataset" in bases:
        raise InvalidArgument(
            f"{kind.__name__} is an iterable dataset, whose samples have no index to cache them "
            "by. Cache the function that prepares one sample instead"
        )
    if callable(subject) and "Dataset" not in bases:
        return CachedFunction(subject, options)
    if hasattr(kind, "__getitem__") and not isinstance(subject, str | bytes):
        return CachedDataset(subject, options)
    raise InvalidArgument(
        "potluck.cache takes a function, or a dataset with __getitem__, "
        f"and its other arguments by keyword. It was given a {kind.__name__}"
    )


def _directory(directory: object) -> str:
    if directory is None:
        return ""
    path = os.fsdecode(directory) if isinstance(directory, str | bytes | os.PathLike) else ""
    if not path or "\0" in path:
        raise InvalidArgument(f"directory must be a path, not {directory!r:.100}")
    return os.path.abspath(os.path.expanduser(path))


def _limit(limit: Any) -> int | None:
    name = "limit"
    if limit is None:
        name = "POTLUCK_CACHE_LIMIT"
        limit = os.environ.get(name, "").strip()
        if not limit:
            return None
    try:
        if isinstance(limit, str):
            size = _native.parse_size(limit)
        else:
            size = int(limit) if isinstance(limit, float) else operator.index(limit)
    except (TypeError, ValueError, OverflowError):
        size = 0
    if isinstance(limit, bool) or not 0 < size < 2**63:
        raise InvalidArgument(
            f'{name} must be a positive number of bytes or a size such as "50GB", '
            f"not {limit!r:.100}"
        )
    has_unit = isinstance(limit, str) and limit.strip()[-1].isalpha()
    if size < _LEAST_BARE_LIMIT and not has_unit:
        raise InvalidArgument(
            f"{name} is ambiguous: {size} bytes would empty the cache. "
            f'Give it with a unit, such as "{size}GB" or "{size}B"'
        )
    return size


def _version(version: object) -> str | None:
    if version is None:
        return None
    text = str(version).strip() if isinstance(version, str | int) else ""
    if not text or isinstance(version, bool):
        raise InvalidArgument(f'version must be a text such as "v1", not {version!r:.100}')
    return text
