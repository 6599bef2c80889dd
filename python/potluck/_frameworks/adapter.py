"""The interface between a loader and the framework that uses it, in both directions."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

SKIPPING_ADVICE = (
    "Skipping a number of batches does not resume a shared pass. accelerator.load_state() "
    "restores the position, and for the Hugging Face Trainer use potluck.transformers.Trainer"
)


class Sampling(NamedTuple):
    """How a loader picks and batches its samples, which an adapter must know to shard it."""

    dataset: Any
    is_stream: bool
    order: str
    output: str
    seed: int | None
    gives_torch_batches: bool
    """False if the loader shares or seeds each row, so that its batches differ from torch's."""
    source: Any
    """The batch sampler, or without batching the sampler. A stream has None."""
    sampler: Any
    """The sampler of single indices, or None if a custom batch sampler hides it."""
    is_plain_random: bool
    """Whether that is torch's own `RandomSampler`, without replacement."""
    generator: Any
    is_batched: bool
    batch_size: int
    drop_last: bool
    padding: int
    """How many of the last ranks end their pass with a sample that another rank has too."""


class Position(NamedTuple):
    """Where a loader's next pass begins."""

    epoch: int
    is_loaded: bool
    """Whether a stored state has been loaded since the last pass."""
    is_mid_pass: bool
    """Whether that state holds an unfinished pass, of which the next is the rest."""


class Loader(Protocol):
    """What an adapter needs from `potluck.DataLoader`."""

    _prepared: "Adapter | None"
    """The adapter that Accelerate's `prepare` has given the loader for good."""
    _stands_for_shuffle: bool
    """Whether a framework has put the sampler in the place of one that had order="any"."""

    def set_epoch(self, epoch: int) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: list[dict[str, Any]]) -> None: ...

    def _describe_sampling(self) -> Sampling: ...

    def _describe_position(self) -> Position: ...

    def _next_pass(self) -> Iterator[Any]: ...

    def _mark_last_batch(self, reads_ahead: bool) -> Iterator[tuple[Any, bool]]:
        """The batches of the next pass, each with a flag that is true for the last one."""

    def _save_state(self, is_pass_over: bool = False, is_as_stock: bool = False) -> dict[str, Any]:
        """`is_as_stock` records that the loader is shuffled and sharded as Accelerate's own is."""


class Adapter:
    """What a framework changes about a loader. This base class serves a script without one."""

    seed: int | None = None
    """The seed that all ranks shuffle by, if the adapter has sharded the loader with one."""

    def iterate(self, loader: Loader) -> Iterator[Any]:
        """The result of `iter(loader)`."""
        return loader._next_pass()

    def reading_ahead(self) -> Callable[[], bool] | None:
        """A function that tells if the framework fetches each batch one step before it is used."""
        return None

    def state_dict(self, loader: Loader) -> dict[str, Any]:
        return loader._save_state()

    def before_load(self, loader: Loader, is_as_stock: bool) -> None:
        """Gets the loader ready for a stored state, which was saved with this `is_as_stock`."""
