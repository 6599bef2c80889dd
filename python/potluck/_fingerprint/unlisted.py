"""Tells whether code reaches a library of which it is not known how it uses files.

Such a library may map a file or test for one in compiled code, or keep what it has read in
globals of its own. None of that shows while it runs.
"""

import ctypes
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType

from potluck._fingerprint.imports import Imported, is_users_source
from potluck._fingerprint.parts import Trace

# These keep no data of the user's in globals. They reach it through Python, through the readers
# in `_files/readers.py`, or with reads that the kernel counts.
_LISTED = (sys.stdlib_module_names - {"ctypes", "_ctypes"}) | {
    *("PIL", "albumentations", "cv2", "einops", "h5py", "kornia", "monai", "nibabel", "numpy"),
    *("pandas", "potluck", "pyarrow", "regex", "safetensors", "scipy", "skimage", "soundfile"),
    *("timm", "tokenizers", "torch", "torchvision", "tqdm", "transformers"),
    *("datasets", "gymnasium", "lightning", "pytorch_lightning", "sklearn", "webdataset"),
    *("attr", "ml_collections", "omegaconf", "pydantic", "typing_extensions", "wandb", "yaml"),
}
_C_DATA = ctypes._SimpleCData, ctypes.Array


def reaches_unlisted_library(trace: Trace) -> bool:
    # Shared counters are ctypes objects too, and they call nothing.
    values = (it for it in trace.values if not issubclass(type(it), _C_DATA))
    names = (it for it in set(map(_module_of, values)) if it.partition(".")[0] not in _LISTED)
    return not all(map(is_users_source, names))


def _module_of(value: object) -> str:
    kind = type(value)
    if type(value) is Imported:
        return value.module
    if issubclass(kind, ModuleType):
        return str(vars(value).get("__name__"))
    has_own = kind in (FunctionType, BuiltinFunctionType) or issubclass(kind, type)
    return str((value if has_own else kind).__module__ or "builtins")
