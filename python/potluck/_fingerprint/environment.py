"""The process's settings that can change a sample: environment variables and library defaults."""

import os
import re
from collections.abc import Iterator
from itertools import starmap
from types import CodeType

from potluck._objects import bytecode
from potluck._objects.data import key_label
from potluck._support.loaded import loaded

# Launchers, schedulers and terminals set these differently for jobs that are otherwise equal.
_PER_JOB = re.compile(
    r"(CUDA|NVIDIA|NCCL|GLOO|ROCR|HIP|GPU|SLURMD?|SRUN|SBATCH|PBS|LSB|SGE|OMPI|PMIX?|MASTER|LOCAL"
    r"|GROUP|ROLE|NODE|TORCHELASTIC|TORCHINDUCTOR|KMP|__KMP|RAY|PL|WANDB|MLFLOW|POTLUCK|PYTEST|SSH"
    r"|TMUX|TERM|XDG|DBUS|VSCODE|JPY)_.*|.*_NUM_THREADS|RANK|WORLD_SIZE|PYTHONHASHSEED|HOSTNAME"
    r"|TMPDIR|PWD|OLDPWD|SHLVL|TMUX|STY|WINDOW|WINDOWID|TERM|DISPLAY|COLUMNS|LINES"
)
_WORD = re.compile(r"\w+")
# Each of these counts only when it has left its default, so importing the library changes nothing.
_LIBRARY_DEFAULTS = {
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"): False,
    ("torchvision", "_image_backend"): "PIL",
    ("torchvision", "_video_backend"): "pyav",
}


def variables(
    code: list[CodeType], holds_environment: bool, strings: set[str]
) -> Iterator[tuple[str, str]]:
    """The paths and values of the variables that the code may read.

    `strings` are those that the digest has met in data.
    """
    usages = list(map(bytecode.usage, code))
    is_computed = holds_environment or any(it.computes_environment_name for it in usages)
    is_read = is_computed or any(it.names & bytecode.ENVIRONMENT_NAMES for it in usages)
    strings = strings.union(*(usage.strings for usage in usages))
    # A library may look up a string for the user, or expand one such as "$DATA/train".
    named = strings.union(*(_WORD.findall(text) for text in strings if "$" in text))
    for name, value in sorted(os.environ.items()):
        if _PER_JOB.fullmatch(name):
            counts = is_read and name in named
        else:
            counts = is_computed or name in named
        # The shell keeps the running program's path in `_`.
        if counts and name != "_":
            yield f"os.environ{key_label(name)}", value


def library_settings() -> Iterator[tuple[str, object]]:
    """The global switches of well-known libraries that the program has changed."""
    default_dtype = loaded("torch", "get_default_dtype")
    if default_dtype and str(default_dtype()) != "torch.float32":
        yield "torch.get_default_dtype()", str(default_dtype())
    for (module, name), default in _LIBRARY_DEFAULTS.items():
        if loaded(module, name) not in (None, default):
            yield f"{module}.{name}", loaded(module, name)


def process_state() -> tuple[object, ...]:
    """Quickly gives what `library_settings` depends on, and the working directory."""
    default_dtype = loaded("torch", "get_default_dtype")
    return os.getcwd(), default_dtype and default_dtype(), *starmap(loaded, _LIBRARY_DEFAULTS)
