"""Makes torch's loaders read through Potluck.

torch's class stays where it is, and only its `__iter__` is replaced. So it does not matter how a
script imports the class or derives from it, and frameworks inspect, rebuild and wrap the loader
as they always do. Whichever loader is iterated in the end gets a `potluck.DataLoader` with the
same arguments as its delegate.
"""

import functools
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import potluck
from potluck._log import say, warn
from potluck._run import ORDER_VARIABLE, SHARE_VARIABLE
from potluck.errors import InvalidArgument

if TYPE_CHECKING:
    import torch.utils.data

    TorchLoader = torch.utils.data.DataLoader[Any]

# Older releases of torch lack some of these attributes.
_OPTIONS = (
    "collate_fn",
    "generator",
    "in_order",
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "timeout",
    "worker_init_fn",
)
_WORKER_OPTIONS = ("multiprocessing_context", "persistent_workers", "prefetch_factor")
# A subclass that overrides one of these changes how torch's own iterator reads.
_ITERATOR_HOOKS = ("_get_iterator", "_index_sampler", "_auto_collation")


def patch(module: ModuleType) -> None:
    """Patch `torch.utils.data.dataloader`. The rest of torch may not be imported yet."""
    share, order = os.environ.get(SHARE_VARIABLE), os.environ.get(ORDER_VARIABLE)
    if not share:
        return
    torch_iter = module.DataLoader.__iter__
    torch_iterator_init = module._BaseDataLoaderIter.__init__

    @functools.wraps(torch_iter)
    def iterate(loader: "TorchLoader") -> Iterator[Any]:
        delegate = None
        if _is_ours_to_replace(loader):
            caller = str(sys._getframe(1).f_globals.get("__name__"))
            delegate = _Delegation.of(loader).update(loader, share, *_order(loader, order, caller))
        batches: Iterator[Any] = torch_iter(loader) if delegate is None else iter(delegate)
        return batches

    # A subclass whose `__iter__` never calls torch's is noticed only when it makes an iterator.
    @functools.wraps(torch_iterator_init)
    def init_iterator(iterator: object, loader: "TorchLoader", *args: Any, **kwargs: Any) -> None:
        if _is_ours_to_replace(loader):
            _Delegation.of(loader).warn_once(loader)
        torch_iterator_init(iterator, loader, *args, **kwargs)

    module.DataLoader.__iter__ = iterate
    module._BaseDataLoaderIter.__init__ = init_iterator


def _is_ours_to_replace(loader: "TorchLoader") -> bool:
    """A loader inside a worker is part of a dataset, and Potluck's own has chosen for itself."""
    from torch.utils.data import get_worker_info

    return get_worker_info() is None and not isinstance(loader, potluck.DataLoader)


class _Delegation:
    """The Potluck loader that reads for one of torch's, or the reason why there is none."""

    def __init__(self) -> None:
        self._delegate: potluck.DataLoader[Any] | None = None
        self._built_from: dict[str, Any] = {}
        self._refusal = "its class makes its own iterator"
        self._logged_order: str | None = None
        self._has_warned = False

    @staticmethod
    def of(loader: "TorchLoader") -> "_Delegation":
        delegation: _Delegation = vars(loader).setdefault("_potluck_delegation", _Delegation())
        return delegation

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A loader that is pickled or deeply copied leaves its delegate behind."""
        return _Delegation, ()

    def update(
        self, loader: "TorchLoader", share: str, order: str, reason: str
    ) -> "potluck.DataLoader[Any] | None":
        """The delegate for the next pass. It is rebuilt if the script has changed the loader."""
        from torch.utils.data import DataLoader

        if any(getattr(type(loader), it) is not getattr(DataLoader, it) for it in _ITERATOR_HOOKS):
            return None
        arguments = _arguments(loader)
        inputs = {**arguments, "order": order, "pid": os.getpid()}
        if _are_same(inputs, self._built_from):
            return self._delegate
        self._delegate = None
        build = functools.partial(potluck.DataLoader, share=share, **arguments)
        try:
            try:
                self._delegate = build(order=order)
            except InvalidArgument:
                order, reason = "fixed", "its sampler is not one that Potluck may reorder"
                self._delegate = build(order=order)
        except (ValueError, NotImplementedError) as refusal:
            self._refusal = str(refusal)
        self._built_from = inputs
        if self._delegate is not None and order != self._logged_order:
            self._logged_order = order
            say(f"{_describe(loader)} reads with order={order!r}, because {reason}")
        return self._delegate

    def warn_once(self, loader: "TorchLoader") -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{_describe(loader)} runs on torch's class and shares nothing: {self._refusal}")


def _arguments(loader: "TorchLoader") -> dict[str, Any]:
    """The constructor's arguments for a loader that does what this one would do now."""
    from torch.utils.data import IterableDataset

    names = ["dataset", *_OPTIONS, *(_WORKER_OPTIONS if loader.num_workers else ())]
    if isinstance(loader.dataset, IterableDataset):
        names += ["batch_size", "drop_last"]
    elif loader.batch_sampler is not None:
        names += ["batch_sampler"]
    else:
        names += ["batch_size", "sampler"]
    return {name: getattr(loader, name) for name in names if hasattr(loader, name)}


def _are_same(these: dict[str, Any], those: dict[str, Any]) -> bool:
    """Objects are compared by identity, since `==` on a dataset may be slow or give an array."""
    return these.keys() == those.keys() and all(
        value is those[name] or (isinstance(value, int | str) and value == those[name])
        for name, value in these.items()
    )


def _order(loader: "TorchLoader", chosen: str | None, caller: str) -> tuple[str, str]:
    """The order to ask for, and why. `caller` is the module that iterates the loader."""
    if chosen:
        return chosen, "--order says so"
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if loader.generator is not None or getattr(sampler, "generator", None) is not None:
        return "fixed", "it has a generator of its own"
    if caller == "accelerate.data_loader":
        # The run that is interrupted must keep the order too, or the wrong batches are skipped.
        return "fixed", "Accelerate resumes it by skipping batches"
    if _world_size() > getattr(sampler, "num_replicas", 1):
        return "fixed", "several ranks read its shard"
    return "any", "it shuffles at random"


def _world_size() -> int:
    from torch import distributed

    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size()
    announced = os.environ.get("WORLD_SIZE", "").strip()
    return int(announced) if announced.isdecimal() else 1


def _describe(loader: "TorchLoader") -> str:
    return f"the {type(loader).__name__} over {type(loader.dataset).__name__}"
