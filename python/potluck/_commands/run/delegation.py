"""The `potluck.DataLoader` that reads for one of torch's loaders, called its delegate."""

import multiprocessing
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, TypeAlias

from torch.utils import data

from potluck._commands.run import Options
from potluck._commands.run.last_lines import tally_of
from potluck._commands.run.orders import set_order
from potluck._commands.run.vouching import Vouch
from potluck._loader.loader import TORCH_ARGUMENTS, DataLoader
from potluck._support import values
from potluck._support.log import say, warn
from potluck._workers.process import makes_threads

TorchLoader: TypeAlias = "data.DataLoader[Any]"

# torch ignores these once a script has set `num_workers` to 0, and Potluck would not.
_WITHOUT_WORKERS = {
    "multiprocessing_context": None,
    "persistent_workers": False,
    "prefetch_factor": None,
}
# A subclass that overrides one of these changes how torch's own iterator reads.
_HOOKS = ("_index_sampler", "_auto_collation")


class Delegation:
    """Holds a torch loader's delegate, or the reason why it has none."""

    def __init__(self, loader: TorchLoader) -> None:
        self._owner = weakref.ref(loader)
        self._delegate: DataLoader[Any] | None = None
        self._vouch: Vouch | None = None
        self._refusal = "its class makes its own iterator"
        self._logged: str | None = None
        self._has_warned = False

    @staticmethod
    def of(loader: TorchLoader) -> "Delegation | None":
        """A loader inside a worker is part of a dataset, and gets none. Nor does Potluck's own."""
        if data.get_worker_info() is not None or isinstance(loader, DataLoader):
            return None
        delegation = vars(loader).get("_potluck_delegation")
        # A shallow copy of a loader arrives with the delegation of the original.
        if delegation is None or delegation._owner() is not loader:
            delegation = vars(loader)["_potluck_delegation"] = Delegation(loader)
        return delegation

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """In a pickle or a deep copy this becomes None, which needs no Potluck to load."""
        return type(None), ()

    def vouch(self, text: str, dataset: object) -> None:
        self._vouch = Vouch(text, dataset)

    def iterator(
        self, loader: TorchLoader, options: Options, first_seed: int
    ) -> Iterator[Any] | None:
        """The delegate's next iterator, or None if torch has to read."""
        kind = type(loader)
        has_hook = any(getattr(kind, it) is not getattr(data.DataLoader, it) for it in _HOOKS)
        if has_hook and isinstance(loader.dataset, data.IterableDataset):
            self._refusal = "its class changes how a stream is batched"
            return None
        if makes_threads(loader.multiprocessing_context or multiprocessing):
            self._refusal = "its workers are threads"
            return None
        name = _describe(loader)
        line = f"{name} has no workers, so it is read in this process and not shared"
        try:
            delegate = self._updated(loader)
            # Without workers the script reads its own dataset, and may rely on that.
            delegate.share = values.text("share", options.share) if loader.num_workers else None
            delegate.order = "fixed"
            if delegate.share:
                delegate.window = options.window
                delegate.fingerprint = self._vouch.text_for(loader.dataset) if self._vouch else None
                line = set_order(delegate, name, options.order, first_seed)
            delegate._plan()
        except (ValueError, NotImplementedError) as refusal:
            self._refusal = str(refusal)
            return None
        if options.share and line != self._logged:
            self._logged = line
            say(line)
        tally_of(loader.dataset).wants_workers_to_share = bool(options.share) and not delegate.share
        return delegate._get_iterator()

    def _updated(self, loader: TorchLoader) -> DataLoader[Any]:
        """The delegate, with the attributes that the loader has now. It notices changes itself."""
        # `shuffle` is no attribute, and older releases of torch lack some others.
        names = [name for name in TORCH_ARGUMENTS if name != "shuffle" and hasattr(loader, name)]
        attributes = {name: getattr(loader, name) for name in names}
        if not loader.num_workers:
            attributes |= _WITHOUT_WORKERS
        if self._delegate is None:
            # torch's constructor made the samplers from other arguments, and refuses to get both.
            arguments: dict[str, Any] = attributes | {"sampler": None, "batch_sampler": None}
            if not isinstance(loader.dataset, data.IterableDataset):
                del arguments["batch_size"], arguments["drop_last"]
            with warnings.catch_warnings():
                # The script has had the constructor's warnings already.
                warnings.simplefilter("ignore")
                self._delegate = DataLoader(**arguments)
        if not isinstance(loader.dataset, data.IterableDataset):
            # torch's iterator takes the sampler from these properties, which a class may override.
            keys = loader._index_sampler
            attributes |= (
                {"batch_sampler": keys}
                if loader._auto_collation
                else {"batch_sampler": None, "sampler": keys}
            )
        for name, value in attributes.items():
            # torch's `__setattr__` forbids assigning a sampler or a dataset.
            object.__setattr__(self._delegate, name, value)
        return self._delegate

    def warn_once(self, loader: TorchLoader) -> None:
        if not self._has_warned:
            self._has_warned = True
            tally_of(loader.dataset).left_to_torch = self._refusal
            warn(f"{_describe(loader)} runs on torch's class and shares nothing: {self._refusal}")


def _describe(loader: TorchLoader) -> str:
    return f"the {type(loader).__name__} over {type(loader.dataset).__name__}"
