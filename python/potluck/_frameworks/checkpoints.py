"""A prepared loader's state in a checkpoint folder of Accelerate or the Hugging Face Trainer.

Each rank writes a file of its own. Gathering would hang the many scripts that save on the main
process alone.
"""

import json
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from potluck._frameworks.adapter import Loader
from potluck._support.log import warn
from potluck.errors import InvalidArgument


def add_hooks(loader: Loader, accelerator: Any) -> None:
    """Make `save_state` and `load_state` cover the loader, for as long as it is prepared."""
    loader_ref, accelerator_ref = weakref.ref(loader), weakref.ref(accelerator)

    def hook(action: Callable[..., None]) -> Callable[..., None]:
        def run(*arguments: Any) -> None:
            owner: Any = accelerator_ref()
            if (held := loader_ref()) in owner._dataloaders:
                action(held, owner, arguments[-1], owner._dataloaders.index(held))

        return run

    accelerator.register_save_state_pre_hook(hook(save))
    accelerator.register_load_state_pre_hook(hook(load))


def _path(folder: str, number: int, rank: int) -> Path:
    return Path(folder, f"potluck_{number}_rank_{rank}.json")


def save(loader: Loader, accelerator: Any, folder: str, number: int) -> None:
    """Store this rank's state of the job's `number`-th loader."""
    assert loader._prepared
    stored = {
        "processes": accelerator.num_processes,
        "seed": loader._prepared.seed,
        "state": loader.state_dict(),
    }
    path = _path(folder, number, accelerator.process_index)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(stored))


def load(loader: Loader, accelerator: Any, folder: str, number: int) -> None:
    """Restore the job's `number`-th loader from the files of all ranks."""
    if not _path(folder, number, 0).exists():
        warn(f"{folder} holds no state of this Potluck loader, which begins a new pass")
        return
    first = _read(_path(folder, number, 0))
    paths = [_path(folder, number, rank) for rank in range(first["processes"])]
    is_whole = all(path.exists() for path in paths)
    if is_whole:
        loader.load_state_dict([_read(path)["state"] for path in paths])
    if loader._prepared and loader._prepared.seed is not None and first["seed"] is not None:
        loader._prepared.seed = first["seed"]
    if is_whole:
        return
    loader.set_epoch(first["state"].get("epoch"))
    if first["state"].get("progress"):
        warn(
            f"{folder} lacks the loader's state of some ranks, so the interrupted pass begins "
            "again. Call save_state() on every process"
        )


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except ValueError:
        stored = None
    match stored:
        case {"processes": int(count), "seed": int() | None, "state": dict()} if (
            0 < count < 1 << 20
        ):
            return dict(stored)
    raise InvalidArgument(f"{path} is damaged: it is not the state of a Potluck loader")
