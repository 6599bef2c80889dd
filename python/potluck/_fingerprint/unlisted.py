"""Tells whether code reaches a library of which it is not known how it uses files.

Such a library may map a file or test for one in compiled code, or keep what it has read in
globals of its own. None of that shows while it runs.
"""

import sys
from types import BuiltinFunctionType, FunctionType, ModuleType

from potluck._fingerprint.imports import Imported
from potluck._fingerprint.origins import is_library
from potluck._fingerprint.parts import Trace

# These keep no data of the user's in globals. They reach it through Python, through the readers
# in `_files/readers.py`, or with reads that the kernel counts.
_LISTED = (sys.stdlib_module_names - {"ctypes", "_ctypes"}) | {
    *("PIL", "albumentations", "cv2", "einops", "h5py", "kornia", "monai", "nibabel", "numpy"),
    *("pandas", "potluck", "pyarrow", "regex", "safetensors", "scipy", "skimage", "soundfile"),
    *("timm", "tokenizers", "torch", "torchaudio", "torchvision", "tqdm", "transformers"),
    *("attr", "ml_collections", "omegaconf", "pydantic", "typing_extensions", "wandb", "yaml"),
}


def reaches_unlisted_library(trace: Trace) -> bool:
    return any(map(_is_unlisted, set(map(_module_of, trace.values))))


def _module_of(value: object) -> str:
    kind = type(value)
    if type(value) is Imported:
        return value.module
    if issubclass(kind, ModuleType):
        return str(vars(value).get("__name__"))
    has_own = kind in (FunctionType, BuiltinFunctionType) or issubclass(kind, type)
    return str((value if has_own else kind).__module__ or "builtins")


def _is_unlisted(name: str) -> bool:
    if name.partition(".")[0] in _LISTED:
        return False
    # The user's own module counts as a library only if it is compiled, or cannot be looked into.
    module = sys.modules.get(name)
    file = str(getattr(module, "__dict__", {}).get("__file__"))
    return module is None or is_library(name) or file.endswith(".so")
