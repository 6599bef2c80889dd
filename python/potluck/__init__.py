"""A data loader that lets training jobs pool their workers."""

from potluck import errors
from potluck._native import __version__

__all__ = ["__version__", "errors"]
