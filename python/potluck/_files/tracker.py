"""Which files some code may depend on. There are four kinds:

- *used*: a call opens, lists or tests for the file. `noting` sees that.
- *held*: one of the code's objects has the file open or mapped.
- *kept*: an earlier call read the file, and may have kept it in memory. See `kept.py`.
- *named*: one of the code's strings leads to the file. Those count only if compiled code may read
  files out of sight, since there may be very many.
"""

import ctypes
import os
import re
import sys
from pathlib import PurePath

from potluck._files.named import NOT_DATA, open_files, paths_in
from potluck._files.readers import READERS, Noting
from potluck._files.reads import Reads
from potluck._objects.imports import is_users_source, module_of
from potluck._objects.search import aliases_in
from potluck._objects.trace import Trace
from potluck._support.lazy import lazy

# These libraries keep no data of the user's in globals. They reach files through Python, through
# the functions in `readers.py`, or with reads that the kernel counts. Any other may map a file,
# test for one or keep one in compiled code, and none of that shows.
_KNOWN_LIBRARIES = (sys.stdlib_module_names - {"ctypes", "_ctypes"}) | {
    *("PIL", "albumentations", "cv2", "einops", "h5py", "kornia", "monai", "nibabel", "numpy"),
    *("pandas", "potluck", "pyarrow", "regex", "safetensors", "scipy", "skimage", "soundfile"),
    *("timm", "tokenizers", "torch", "torchvision", "tqdm", "transformers"),
    *("datasets", "gymnasium", "lightning", "pytorch_lightning", "sklearn", "webdataset"),
    *("easydict", "lightning_fabric", "munch", "yacs"),
    *("attr", "ml_collections", "omegaconf", "pydantic", "typing_extensions", "wandb", "yaml"),
}
_MAX_SHORT_LIST, _MAX_FIRST_NAMED = 64, 16


class FileTracker:
    def __init__(self, trace: Trace) -> None:
        self.held = trace.files
        self.open_files = [file for file in trace.files if not file.is_mapped]
        self.has_hidden_memory = trace.has_hidden_memory
        self.has_unknown_library = reaches_unknown_library(trace)
        self.aliases, nameless = aliases_in(trace, READERS.function_ids())
        # A reader that lies in a list cannot be intercepted, so any call may have used it.
        self._holds_reader = bool(nameless)
        self._data = [*trace.strings, *filter(_is_data, trace.values)]

    def noting(self, reads: Reads, *, counts_bytes: bool = False) -> Noting:
        """Fills in `reads` during a `with` block. `has_unseen_reads` needs `counts_bytes`."""
        return Noting(reads, self.aliases, counts_bytes)

    def has_unseen_reads(self, reads: Reads) -> bool:
        """Whether the block has read from files that were not noted."""
        if reads.has_run_program or reads.has_unseen_inner_reads or self._holds_reader:
            return True
        # What is read beside a handle is taken to come from it, unless it may be another library's.
        has_handle = (reads.handles or self.open_files) and not self.has_unknown_library
        return not has_handle and bool(reads.unseen_bytes())

    def named_paths(self) -> set[bytes]:
        """The files and folders that the strings name. The start of a name, such as "data/train_",
        and a pattern, such as "data/{}.png", stand for their folder."""
        found = set()
        for path in {path for path, _ in paths_in(self._data)}:
            if b"/" in path and not os.path.exists(path):
                path = os.path.dirname(re.split(rb"[{%*]", path)[0])
            # Code splits and joins names at "/" and ".", and does not mean those folders.
            if path.strip(b"./") and not path.startswith(NOT_DATA) and os.path.exists(path):
                found.add(path)
        if self.has_hidden_memory and not found:
            # An object that cannot be read, such as a database connection, may hold any open file.
            found.update(open_files(os.O_RDONLY, os.O_RDWR))
        return found

    @lazy
    def first_named_files(self) -> list[bytes]:
        """A few files, and no folders, that the strings outside long tables name."""
        short = (
            it
            for it in self._data
            if type(it) in (list, tuple, dict) and len(it) <= _MAX_SHORT_LIST
        )
        texts = (it for it in self._data if issubclass(type(it), str | PurePath))
        paths = {path for path, _ in paths_in([*texts, *short])}
        return sorted(filter(os.path.isfile, paths))[:_MAX_FIRST_NAMED]


def reaches_unknown_library(trace: Trace) -> bool:
    # Shared counters are ctypes objects too, and they call nothing.
    counters = ctypes._SimpleCData, ctypes.Array
    modules = {module_of(it) for it in trace.values if not issubclass(type(it), counters)}
    return not all(
        it.partition(".")[0] in _KNOWN_LIBRARIES or is_users_source(it) for it in modules
    )


def _is_data(value: object) -> bool:
    """Other objects are in a trace by their parts already."""
    kind = type(value)
    is_array = str(kind.__module__).startswith(("numpy", "pandas")) and hasattr(value, "shape")
    return is_array or issubclass(kind, str | bytes | PurePath | list | tuple | dict | set)
