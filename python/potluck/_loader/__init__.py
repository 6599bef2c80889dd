"""The DataLoader, from its arguments down to its place in a feed."""

from potluck._loader.loader import DataLoader

__all__ = ["DataLoader"]
