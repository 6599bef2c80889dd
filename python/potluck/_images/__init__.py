"""Native code under Pillow's methods, wherever Potluck runs a dataset. See docs/vision.md.

| module | its job |
|---|---|
| `scope` | which threads use the native code, and putting the replacements in place |
| `deferred` | an ordinary Pillow image whose pixels are native until Pillow asks for them |
| `methods`, `core` | run Pillow's own methods over a native stand-in for its compiled image |
| `files`, `stored` | loading a file without decoding it, or from the cache |
| `tensors` | torchvision's conversion to a tensor and normalising, in one pass |
| `checks`, `report` | compare each kernel with the installed Pillow, and tell `potluck doctor` |

Only `scope` and `report` may be imported before Pillow is.
"""

from potluck._images.scope import CACHE_VARIABLE, Native, stay_native

__all__ = ["CACHE_VARIABLE", "Native", "stay_native"]
