"""A data loader that lets training jobs pool their workers."""

import importlib
from typing import TYPE_CHECKING, Any

from potluck import errors
from potluck._native import __version__
from potluck._parts.shared_window import SharedWindow
from potluck._parts.task_pool import TaskPool
from potluck._support.worker_info import get_worker_info

if TYPE_CHECKING:
    from potluck._cache import cache
    from potluck._loader.loader import DataLoader

__all__ = [
    "DataLoader",
    "SharedWindow",
    "TaskPool",
    "__version__",
    "cache",
    "errors",
    "get_worker_info",
]


def __getattr__(name: str) -> Any:
    # The loader derives from torch's where that is installed, so it is imported on first use.
    if name == "DataLoader":
        from potluck._loader.loader import DataLoader

        return DataLoader
    if name == "cache":
        from potluck._cache import cache

        return cache
    if name in ("batching", "cluster", "rendezvous", "vision"):
        return importlib.import_module(f"potluck.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
