"""Python imports this at its start under `potluck run`, which puts this folder on PYTHONPATH.

It waits for the script to import torch. To import torch or NumPy here would slow down every
interpreter, and would come before the variables that a script sets for them in its first lines.
When the script ends, this prints the last lines, even if Potluck was never imported.
"""

import _socket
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
        self._pid, self._listener = os.getpid(), None
        name = os.environ.get("POTLUCK_RUN_COMMANDS", "").rpartition(" ")[2]
        if name.endswith(f"-{self._pid}"):
            # The command has become this process. If it is a launcher, then it is its descendants
            # that read loaders, and they say so here.
            with contextlib.suppress(OSError):
                listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
                listener.bind(f"\0{name}")
                self._listener = listener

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
        if self._listener:
            try:
                self._listener.recv(1, _socket.MSG_PEEK | _socket.MSG_DONTWAIT)
            except OSError as error:
                return isinstance(error, BlockingIOError)
            finally:
                with contextlib.suppress(OSError):
                    self._listener.close()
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
