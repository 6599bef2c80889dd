"""Python imports this at its start under `potluck run`, which puts this folder on PYTHONPATH.

It waits for the script to import torch. To import torch or NumPy here would slow down every
interpreter, and would come before the variables that a script sets for them in its first lines.
When the script ends, this prints the last lines, even if Potluck was never imported.
"""

import atexit
import contextlib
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
            atexit.unregister(_print_last_lines)
        else:
            loaders.patch(module)


class _LastLines:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._pipe: tuple[int, int] | None = None
        """Its descriptor and its inode."""
        if os.environ.get("POTLUCK_RUN_PID") == str(self._pid):
            # The command has become this process. If it is a launcher, then it is its descendants
            # that read loaders. They say so through this pipe, which only this user can open.
            reader, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
            os.close(writer)
            self._pipe = reader, os.fstat(reader).st_ino
            address = f"/proc/{self._pid}/fd/{reader}:{self._pipe[1]}"
            os.environ["POTLUCK_RUN_PIPES"] = f"{os.environ.get('POTLUCK_RUN_PIPES', '')} {address}"

    def print(self) -> None:
        if os.getpid() != self._pid:
            return
        module = sys.modules.get("potluck._commands.run.last_lines")
        lines = module.lines() if module else []
        if self._has_heard_of_no_loader() and not lines:
            lines = ["the script built no loader of torch's, or read none, so nothing was changed"]
        # The script may have closed either stream, or have set it to None.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stderr.write("".join(f"potluck: {line}.\n" for line in lines))

    def _has_heard_of_no_loader(self) -> bool:
        with contextlib.suppress(OSError):
            if self._pipe and os.fstat(self._pipe[0]).st_ino == self._pipe[1]:
                return not os.read(self._pipe[0], 1)
        return False


def _run_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, and the installation may have its own."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != folder]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


# What is registered first runs last.
_print_last_lines = atexit.register(_LastLines().print)
sys.meta_path.insert(0, _TorchImportHook())
_run_hidden_sitecustomize()
