"""Makes torch's loaders read through Potluck.

torch's class stays where it is, and only the method that makes its iterator is replaced. So it does
not matter how a script imports the class or derives from it, and frameworks inspect, rebuild and
wrap the loader as they always do. Whichever loader is iterated in the end gets a
`potluck.DataLoader` with the same arguments as its delegate.
"""

import functools
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import potluck
from potluck._commands.run import ORDER_VARIABLE, SHARE_VARIABLE
from potluck._support.log import say, warn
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
_ITERATOR_HOOKS = ("_index_sampler", "_auto_collation")


class _Command(NamedTuple):
    share: str | None
    order: str | None
    first_seed: int
    """The random seed that torch gave its generator, before the script could set one."""


def patch(module: ModuleType) -> None:
    """Patch `torch.utils.data.dataloader`. The rest of torch may not be imported yet."""
    if SHARE_VARIABLE not in os.environ:
        return
    share, order = (os.environ.get(name) or None for name in (SHARE_VARIABLE, ORDER_VARIABLE))
    command = _Command(share, order, module.torch._C.default_generator.initial_seed())
    torch_get_iterator = module.DataLoader._get_iterator
    torch_iterator_init = module._BaseDataLoaderIter.__init__

    @functools.wraps(torch_get_iterator)
    def get_iterator(loader: "TorchLoader") -> Iterator[Any]:
        delegate = None
        if _is_ours_to_replace(loader):
            delegate = _Delegation.of(loader).update(loader, command)
        batches: Iterator[Any] = (
            torch_get_iterator(loader) if delegate is None else delegate._get_iterator()
        )
        return batches

    # A subclass that makes an iterator of its own is noticed only when it does.
    @functools.wraps(torch_iterator_init)
    def init_iterator(iterator: object, loader: "TorchLoader", *args: Any, **kwargs: Any) -> None:
        if _is_ours_to_replace(loader):
            _Delegation.of(loader).warn_once(loader)
        torch_iterator_init(iterator, loader, *args, **kwargs)

    module.DataLoader._get_iterator = get_iterator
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
        self._logged: str | None = None
        self._has_warned = False

    @staticmethod
    def of(loader: "TorchLoader") -> "_Delegation":
        delegation = vars(loader).get("_potluck_delegation") or _Delegation()
        vars(loader)["_potluck_delegation"] = delegation
        return delegation

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """In a pickle or a deep copy this becomes None, which needs no Potluck to load."""
        return type(None), ()

    def update(self, loader: "TorchLoader", command: _Command) -> "potluck.DataLoader[Any] | None":
        """The delegate for the next pass. It is rebuilt if the script has changed the loader."""
        from torch.utils.data import DataLoader

        from potluck._workers.process import makes_threads

        if any(getattr(type(loader), it) is not getattr(DataLoader, it) for it in _ITERATOR_HOOKS):
            return None
        if makes_threads(loader.multiprocessing_context or multiprocessing):
            self._refusal = "its workers are threads"
            return None
        # Without workers the script reads its own dataset, and may rely on that.
        share = command.share if loader.num_workers else None
        arguments, kept = _arguments(loader), _why_keep_order(loader, command)
        inputs = {**arguments, "is_free": not kept, "pid": os.getpid()}
        if _are_same(inputs, self._built_from):
            return self._delegate
        self._delegate, self._built_from = None, inputs
        try:
            self._delegate, line = _build(arguments, share, kept, _describe(loader))
        except (ValueError, NotImplementedError) as refusal:
            self._refusal = str(refusal)
            return None
        # A stream's loader makes its own, and the script may set the batch size in this one.
        vars(self._delegate)["batch_sampler"] = loader.batch_sampler
        if command.share and line != self._logged:
            self._logged = line
            say(line)
        return self._delegate

    def warn_once(self, loader: "TorchLoader") -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{_describe(loader)} runs on torch's class and shares nothing: {self._refusal}")


def _build(
    arguments: dict[str, Any], share: str | None, kept: str | None, name: str
) -> "tuple[potluck.DataLoader[Any], str]":
    """The delegate, and a line that says how it reads. `kept` is why its order must stay."""
    from potluck._loader.notices import order_kept

    def build(order: str) -> "potluck.DataLoader[Any]":
        # torch's constructor has given its warnings already.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return potluck.DataLoader(share=share, order=order, **arguments)

    if not share:
        return build(
            "fixed"
        ), f"{name} has no workers, so it is read in this process and not shared"
    try:
        free = build("any")
    except InvalidArgument:
        why = "its sampler is not one that Potluck may reorder"
        return build("fixed"), f"{name} keeps its sampler's order (order='fixed'), because {why}"
    if kept:
        return build("fixed"), order_kept(name, kept, "--order any")
    return free, f"{name} reads with order='any', which shares with jobs of any offset and speed"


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


def _why_keep_order(loader: "TorchLoader", command: _Command) -> str | None:
    if command.order or not command.share:
        return None if command.order == "any" else "--order says so"
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if loader.generator is not None or getattr(sampler, "generator", None) is not None:
        return "it has a generator of its own"
    if hasattr(sampler, "seed"):
        return f"its {type(sampler).__name__} has a seed of its own"
    if sys.modules["torch"].initial_seed() != command.first_seed:
        return "the script has seeded torch, and may resume by skipping batches or be a replicate"
    if _is_called_by("accelerate.data_loader"):
        # The run that is interrupted must keep the order too, or the wrong batches are skipped.
        return "Accelerate resumes it by skipping batches"
    return None


def _is_called_by(module: str) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


def _describe(loader: "TorchLoader") -> str:
    return f"the {type(loader).__name__} over {type(loader.dataset).__name__}"
