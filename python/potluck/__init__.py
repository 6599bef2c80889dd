"""A data loader that lets training jobs pool their workers."""

from potluck import errors
from potluck._native import __version__
from potluck._shared_window import SharedWindow
from potluck._task_pool import TaskPool

__all__ = ["SharedWindow", "TaskPool", "__version__", "errors"]
