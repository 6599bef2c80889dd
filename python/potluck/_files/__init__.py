"""Finds the files that the user's code depends on, for the cache and for a feed alike."""

from potluck._files.named import files_under, named_paths, open_files, paths_in, suffix_of
from potluck._files.readers import READERS, Noting, Unheard
from potluck._files.reads import TICK_NANOSECONDS, Reads

__all__ = [
    "READERS",
    "TICK_NANOSECONDS",
    "Noting",
    "Reads",
    "Unheard",
    "files_under",
    "named_paths",
    "open_files",
    "paths_in",
    "suffix_of",
]
