"""Recognises the training framework that uses a loader, and adapts the loader to it.

The frameworks offer a loader no hooks, so the call stack has to show who is calling. No other
package reads it for that purpose. `adapter.py` has the interface.
"""

from typing import Any

from potluck._frameworks.adapter import SKIPPING_ADVICE, Adapter, Loader
from potluck._frameworks.callers import caller_of, module_of, outer_frames
from potluck._frameworks.lightning import Lightning, is_lightning
from potluck.errors import Internal, InvalidArgument


def adapter_for(loader: Loader) -> Adapter:
    """The adapter for whoever has called the loader's method that calls this."""
    caller = caller_of(loader)
    return loader._prepared or (Lightning(caller) if is_lightning(caller) else Adapter())


def prepare_if_asked(loader: Loader) -> None:
    """Gives the loader Accelerate's adapter, if the caller is `accelerator.prepare`."""
    caller = caller_of(loader)
    asker = module_of(caller), caller.f_code.co_name
    if asker == ("accelerate.accelerator", "prepare_data_loader"):
        # This imports Accelerate, which most scripts do not have.
        from potluck._frameworks.accelerate import Accelerate

        accelerator, placement = caller.f_locals["self"], caller.f_locals["device_placement"]
        try:
            loader._prepared = Accelerate(loader, accelerator, placement)
        except AttributeError as error:
            # Accelerate asks by `getattr` with a default, which would swallow an AttributeError.
            raise Internal(f"this version of Accelerate is not supported: {error}") from error


def is_read_by_accelerate() -> bool:
    """Whether one of Accelerate's own loaders is on the stack. Those resume by skipping batches."""
    return any(module_of(frame) == "accelerate.data_loader" for frame in outer_frames())


class RefusesCopying:
    """An attribute that raises when Accelerate reads it to build a stock loader from Potluck's."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: object, owner: type | None = None) -> Any:
        if loader is None:
            return self
        if module_of(next(outer_frames())) == "accelerate.data_loader":
            raise InvalidArgument(
                "Accelerate is about to replace this Potluck loader with a stock one, in its "
                "function prepare_data_loader or skip_first_batches. Call the Accelerator's "
                f"methods prepare and skip_first_batches instead. {SKIPPING_ADVICE}"
            )
        return vars(loader)[self._name]

    def __set__(self, loader: object, value: Any) -> None:
        vars(loader)[self._name] = value
