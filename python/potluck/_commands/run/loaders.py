"""Makes torch's loaders read through Potluck.

torch's class stays where it is, and only the method that makes its iterator is replaced. So it does
not matter how a script imports the class or derives from it, and frameworks inspect, rebuild and
wrap the loader as they always do. Whichever loader is iterated in the end gets a
`potluck.DataLoader` with the same attributes as its delegate, which `delegation.py` looks after.
The constructor is watched too, since `--fingerprint` must know where a loader was built.
"""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from potluck._commands.run import Options

if TYPE_CHECKING:
    from potluck._commands.run.delegation import Delegation


def patch(module: ModuleType) -> None:
    """Patch `torch.utils.data.dataloader`. The rest of torch may not be imported yet."""
    if not (options := Options.inherited()):
        return
    first_seed = module.torch._C.default_generator.initial_seed()
    torch_init = module.DataLoader.__init__
    torch_get_iterator = module.DataLoader._get_iterator
    torch_iterator_init = module._BaseDataLoaderIter.__init__

    @functools.wraps(torch_init)
    def init(loader: Any, *args: Any, **kwargs: Any) -> None:
        torch_init(loader, *args, **kwargs)
        _keep_tallies()
        if options.fingerprint and (delegation := _delegation_of(loader)):
            delegation.vouch(options.fingerprint, loader.dataset)

    @functools.wraps(torch_get_iterator)
    def get_iterator(loader: Any) -> Iterator[Any]:
        # A loader that comes from a pickle has not been through the constructor.
        _keep_tallies()
        delegation = _delegation_of(loader)
        ours = delegation.iterator(loader, options, first_seed) if delegation else None
        batches: Iterator[Any] = torch_get_iterator(loader) if ours is None else ours
        return batches

    # A subclass that makes an iterator of its own is noticed only when it does.
    @functools.wraps(torch_iterator_init)
    def init_iterator(iterator: object, loader: Any, *args: Any, **kwargs: Any) -> None:
        if delegation := _delegation_of(loader):
            delegation.warn_once(loader)
        torch_iterator_init(iterator, loader, *args, **kwargs)

    module.DataLoader.__init__ = init
    module.DataLoader._get_iterator = get_iterator
    module._BaseDataLoaderIter.__init__ = init_iterator


# The imports below need all of torch, so they must wait until the script has a loader.


def _keep_tallies() -> None:
    from potluck._commands.run.last_lines import tally_of
    from potluck._loader.tally import Tally

    Tally.of = tally_of


def _delegation_of(loader: Any) -> "Delegation | None":
    from potluck._commands.run.delegation import Delegation

    return Delegation.of(loader)
