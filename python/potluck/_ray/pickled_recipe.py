"""The user's code on its way to the actors."""

import io
import pickle
import sys
from types import FunctionType
from typing import Any

from ray import cloudpickle

from potluck._workers.recipe import Recipe
from potluck.errors import InvalidArgument


def pack(recipe: Recipe) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(recipe)
    except Exception as error:
        raise InvalidArgument(
            f"executor='ray' sends {_culprit(recipe)} to other processes, but it cannot be "
            f"pickled: {error}. Open files, locks and connections on first use, not in __init__"
        ) from error
    pickler.dump(dict(pickler.of_the_script))
    return file.getvalue()


def unpack(pickled_recipe: bytes) -> Recipe:
    unpickler = pickle.Unpickler(io.BytesIO(pickled_recipe))
    recipe: Recipe = unpickler.load()
    # The script's classes came as copies. A sample must name them, to arrive as the originals.
    vars(sys.modules["__main__"]).update(unpickler.load())
    return recipe


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Notes the classes and functions of the user's script that it meets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.of_the_script: dict[str, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        is_definition = issubclass(type(value), type | FunctionType)
        name = value.__name__ if is_definition else ""
        if is_definition and vars(sys.modules["__main__"]).get(name) is value:
            self.of_the_script[name] = value
        return super().reducer_override(value)


def _culprit(recipe: Recipe) -> str:
    for name in ("collate_fn", "worker_init_fn"):
        try:
            _Pickler(io.BytesIO()).dump(getattr(recipe, name))
        except Exception:
            return name
    return "the dataset"
