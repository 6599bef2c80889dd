"""How `load` gets to a fresh interpreter."""

import functools
import pickle
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from potluck._objects import origins
from potluck.errors import InvalidArgument

# cloudpickle's list of modules that travel by value is global.
_by_value_lock = threading.Lock()


def write_recipe(load: Callable[[], Any]) -> bytes:
    try:
        pickled = _pickle_as_it_is_now(load)
    except ImportError:
        raise
    except Exception as error:
        raise InvalidArgument(f"{load!r} cannot be sent to the model's process: {error}") from error
    return pickle.dumps((sys.argv, _source_digests(), pickled))


def follow_recipe(recipe: bytes) -> Callable[..., Any]:
    sys.argv, sources, pickled = pickle.loads(recipe)
    model = pickle.loads(pickled)()
    for name, digest in _source_digests().items():
        if sources.get(name, digest) != digest:
            raise InvalidArgument(
                f"the module {name} was edited after the SharedModel was made, so loading it now "
                "might give a different model"
            )
    if not callable(model):
        raise InvalidArgument(f"load returned a {type(model).__name__}, which is not callable")
    return model  # type: ignore[no-any-return]


def _cloudpickle() -> Any:
    try:
        import cloudpickle  # type: ignore[import-untyped]
    except ImportError as error:
        raise ImportError("SharedModel needs cloudpickle: pip install cloudpickle") from error
    return cloudpickle


def _pickle_as_it_is_now(load: Any) -> bytes:
    """Sends the user's module by value, so `load` sees the globals that were fingerprinted."""
    cloudpickle = _cloudpickle()
    function = load.func if isinstance(load, functools.partial) else load
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    with _by_value_lock:
        registered = cloudpickle.list_registry_pickle_by_value()
        if module is None or not _is_users(module) or module.__name__ in registered:
            return bytes(cloudpickle.dumps(load))
        cloudpickle.register_pickle_by_value(module)
        try:
            return bytes(cloudpickle.dumps(load))
        finally:
            cloudpickle.unregister_pickle_by_value(module)


def _is_users(module: object) -> bool:
    return issubclass(type(module), ModuleType) and not origins.is_library_namespace(
        object.__getattribute__(module, "__dict__")
    )


def _source_digests() -> dict[str, bytes | None]:
    return {
        name: origins.source_digest(vars(module).get("__file__"))
        for name, module in sys.modules.copy().items()
        if name not in ("__main__", "__mp_main__") and _is_users(module)
    }
