"""Finds the files that the user's code depends on, for the cache and for a feed alike.

`tracker.py` explains the four ways in which a file can matter.
"""

from potluck._files.kept import KeptFiles, suffix_of
from potluck._files.named import files_under, open_files, paths_in
from potluck._files.readers import READERS, Unheard
from potluck._files.reads import TICK_NANOSECONDS, Reads
from potluck._files.tracker import FileTracker, reaches_unknown_library

__all__ = [
    "READERS",
    "TICK_NANOSECONDS",
    "FileTracker",
    "KeptFiles",
    "Reads",
    "Unheard",
    "files_under",
    "open_files",
    "paths_in",
    "reaches_unknown_library",
    "suffix_of",
]
