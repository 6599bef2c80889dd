"""The model's process: a fresh interpreter, so it may use CUDA whatever its starter did."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from potluck._native import ModelHost, PackedRows
from potluck._servers import daemon
from potluck._workers.failure import Failure
from potluck.batching._recipe import follow_recipe
from potluck.batching._rows import pack, unpack

# Goes to the background first, so that its starter does not wait for the imports.
_START = """\
import os, runpy, sys
runpy.run_path(sys.argv[2])["detach"](os.environ.get("POTLUCK_MODEL_LOG"))
# Workers keep every core busy, and a thread that spins for another then wastes its turn.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
sys.path[:] = sys.argv[3:-3]
from potluck.batching._host import main
main()
"""

is_model_process = False


def command() -> list[str]:
    """Starts `main` with this process's import path. The client appends three arguments."""
    path = [os.path.abspath(entry) for entry in sys.path]
    return [sys.executable, "-u", "-c", _START, "potluck-model", daemon.__file__, *path]


def main() -> None:
    global is_model_process
    is_model_process = True
    host = ModelHost(sys.argv)
    try:
        if (recipe := host.recipe()) is None:
            return
        try:
            model = follow_recipe(recipe)
        except BaseException as error:
            host.loaded(Failure.of(error, "loading a shared model").pack())
            return
        del recipe
        host.loaded(None)
        _serve(host, model)
    finally:
        host.close()


def _serve(host: ModelHost, model: Callable[..., Any]) -> None:
    while (batch := host.next_batch()) is not None:
        try:
            outputs = _run(model, batch)
        except BaseException as error:
            host.fail(Failure.of(error, "a shared model").pack())
            if _cuda_is_broken():
                return
        else:
            host.answer(outputs)


def _run(model: Callable[..., Any], batch: PackedRows) -> PackedRows:
    inputs = unpack(batch)
    if torch := sys.modules.get("torch"):
        torch.set_grad_enabled(False)
    return pack(model(inputs), "the model's output")


def _cuda_is_broken() -> bool:
    """After a device-side assertion every later call fails, so only a new process helps."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return False
    with contextlib.suppress(Exception):
        torch.cuda.synchronize()
        return False
    return True
