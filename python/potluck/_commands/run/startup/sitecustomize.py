"""Python imports this at its start under `potluck run`, which puts this folder on PYTHONPATH.

It waits for the script to import torch. To import torch or NumPy here would slow down every
interpreter, and would come before the variables that a script sets for them in its first lines.
"""

import importlib.machinery
import importlib.util
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

_TORCH_MODULE = "torch.utils.data.dataloader"


class _TorchImportHook:
    """Finds torch's loader module as Python would, and has it patched as soon as it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != _TORCH_MODULE:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is not None and spec.origin is not None:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


class _PatchingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        try:
            from potluck._commands.run import loaders
        except ImportError as error:
            # The script has started an interpreter of another environment.
            message = f"potluck run leaves the loaders of {sys.executable} to torch: {error}"
            warnings.warn(message, stacklevel=1)
        else:
            loaders.patch(module)


def _run_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, and the installation may have its own."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != folder]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _TorchImportHook())
_run_hidden_sitecustomize()
