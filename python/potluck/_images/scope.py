"""Which threads use the native code, and putting the replacements in place while any does."""

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

CACHE_VARIABLE = "POTLUCK_RUN_CACHE"
NATIVE_VARIABLE = "POTLUCK_NATIVE"

Function = Callable[..., Any]
"""A library's function, which takes the user's arguments."""
Limit = bool | int | float | str
"""False for no cache of decoded pixels, True for one with the usual limit, or a size."""


class _Target(NamedTuple):
    module: str
    owner: str
    """A class of that module, or nothing for the module itself."""
    name: str
    maker: str
    """The function of this package that makes the replacement from the original."""


_TARGETS = [
    _Target("PIL.Image", "Image", "load", "deferred.load"),
    _Target("PIL.Image", "Image", "tobytes", "methods.tobytes"),
    *(
        _Target("PIL.Image", "Image", name, "methods.cheap")
        for name in ("copy", "crop", "histogram", "split", "transpose")
    ),
    _Target("PIL.Image", "Image", "point", "methods.point"),
    _Target("PIL.Image", "Image", "convert", "methods.convert"),
    _Target("PIL.Image", "Image", "resize", "methods.costly"),
    _Target("PIL.Image", "Image", "filter", "methods.filter"),
    _Target("PIL.Image", "Image", "_Image__transformer", "methods.transformer"),
    _Target("PIL.Image", "", "blend", "methods.blend"),
    _Target("PIL.Image", "", "merge", "methods.merge"),
    _Target("PIL.Image", "", "new", "methods.new"),
    _Target("PIL.ImageFile", "ImageFile", "load", "files.load"),
    _Target("PIL.WebPImagePlugin", "WebPImageFile", "load", "files.load"),
    _Target("torchvision.transforms.transforms", "Compose", "__call__", "tensors.compose"),
    _Target("torchvision.transforms.v2._container", "Compose", "forward", "tensors.compose"),
]
_MODULES = frozenset(target.module for target in _TARGETS)


class _Thread(threading.local):
    """The class's own attributes hold for every thread that has set none."""

    is_native = False
    cache: Limit = False


thread = _Thread()
_lock = threading.RLock()
_users = 0
_seen_modules: frozenset[str] = frozenset()
_replaced: list[tuple[object, str, Function, Function]] = []


def _forget_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_lock)


class Native:
    """Within the `with` block, this thread uses the native code. Nothing of it shows afterwards."""

    def __init__(self, cache: Limit = False) -> None:
        self._cache = cache

    def __enter__(self) -> None:
        global _users
        self._before = dict(vars(thread))
        thread.is_native, thread.cache = True, self._cache or thread.cache or _run_cache()
        with _lock:
            _users += 1
            _replace()

    def __exit__(self, *_: object) -> None:
        global _users, _seen_modules
        vars(thread).clear()
        vars(thread).update(self._before)
        with _lock:
            _users -= 1
            if not _users:
                for owner, name, original, replacement in _replaced:
                    if vars(owner).get(name) is replacement:
                        setattr(owner, name, original)
                _replaced.clear()
                _seen_modules = frozenset()


def stay_native() -> None:
    """Lets every thread of a worker use the native code, with the libraries imported so far."""
    global _users
    with _lock:
        if not _Thread.is_native:
            vars(thread).clear()
            _Thread.is_native, _Thread.cache = True, _run_cache()
            _users += 1
        _replace()


@contextlib.contextmanager
def pillow_only() -> Iterator[None]:
    before, thread.is_native = thread.is_native, False
    try:
        yield
    finally:
        thread.is_native = before


def is_turned_off() -> bool:
    return os.environ.get(NATIVE_VARIABLE, "").strip().lower() in ("0", "false", "no", "off")


def _run_cache() -> Limit:
    return os.environ.get(CACHE_VARIABLE) or False


def _replace() -> None:
    global _seen_modules
    if "PIL.Image" not in sys.modules or not (sys.modules.keys() & _MODULES) - _seen_modules:
        return
    # `Image.open` would import this only when the first file is at hand.
    importlib.import_module("PIL.ImageFile")
    seen, _seen_modules = _seen_modules, _MODULES & sys.modules.keys()
    for target in _TARGETS:
        if target.module in _seen_modules and target.module not in seen:
            module = sys.modules[target.module]
            owner = getattr(module, target.owner, module)
            original = vars(owner).get(target.name)
            # A function that the script has replaced may do anything, and is left alone.
            if getattr(original, "__globals__", None) is vars(module):
                replacement = _replacement(target.maker, original)
                _replaced.append((owner, target.name, original, replacement))  # type: ignore[arg-type]
                setattr(owner, target.name, replacement)


@functools.cache
def _replacement(maker: str, original: Function) -> Function:
    module, name = maker.split(".")
    make = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return functools.wraps(original)(make(original))
