"""The public face of the loader."""

import inspect
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from potluck import _frameworks
from potluck._frameworks import lightning, ranks
from potluck._frameworks.adapter import Adapter, Position, Sampling
from potluck._loader import arguments, base, state
from potluck._loader.batches import Batches
from potluck._loader.engine import Engine
from potluck._loader.plan import Plan
from potluck._loader.stats import Stats
from potluck._support import values
from potluck._workers.process import makes_threads
from potluck.errors import InvalidArgument

_Sample = TypeVar("_Sample", covariant=True)
_Self = TypeVar("_Self")


class DataLoader(base.Loader[_Sample]):
    """torch's DataLoader, for jobs that prepare their samples together.

    The arguments up to `in_order` are torch's. docs/reference.md has the details of the rest.

    Args:
        share: Loaders with this name and the same dataset pool their workers and samples.
        order: "any" shares at any offset and speed, "fixed" keeps the sampler's order, and
            "latest" reads an endless stream. The default is "any" for a shared shuffle that
            has no generator or seed of its own.
        seed: Seeds a plain shuffle and each sample of a map-style dataset, so that they depend on
            nothing but this, the epoch and the sample's position in it.
        window: How much memory the samples that are kept for sharing may take. The default is
            1 GiB, or an eighth of the job's memory limit if that is less.
        fingerprint: Your promise that all loaders with this text have the same dataset. It covers
            the dataset as it is when it is first read, and no later edit.
        on_error: "raise", or "skip" to substitute another sample for one that fails.
        output: "torch", "numpy" or "jax".
        executor: "ray" runs the workers as actors on a Ray cluster.
        endpoint: "host:port" or "auto", to share across hosts. The default is POTLUCK_ENDPOINT.
        record: A new file, to which the index and seed of every delivered sample are written.
        replay: Such a file, whose batches are delivered again.
    """

    timeout: Any = _frameworks.RefusesCopying()
    _prepared: Adapter | None = None
    _stands_for_shuffle = False
    _iterator: Any = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        share: str | None = None,
        order: str | None = None,
        seed: int | None = None,
        window: int | str | None = None,
        fingerprint: str | None = None,
        on_error: str = "raise",
        output: str | None = None,
        executor: str | None = None,
        endpoint: str | None = None,
        record: str | os.PathLike[str] | None = None,
        replay: str | os.PathLike[str] | None = None,
    ) -> None:
        for_torch = {name: value for name, value in locals().items() if name in TORCH_ARGUMENTS}
        base.check_torch_version()
        arguments.check_torch_arguments(for_torch)
        # torch has `in_order` only from 2.6 on.
        del for_torch["in_order"]
        self.executor = arguments.executor(executor, num_workers)
        super().__init__(**for_torch)
        self.in_order = in_order
        # Under the arguments' own names, because Lightning rebuilds a loader from its attributes.
        self.share = values.text("share", share)
        self.order = order
        self.seed = arguments.seed(seed)
        self.window = window
        self.fingerprint = values.text("fingerprint", fingerprint)
        self.on_error = arguments.choice("on_error", on_error, "raise", "skip")
        self.output = output
        self.endpoint = endpoint
        self.record, self.replay = record, replay
        if isinstance(sampler, base.DistributedSampler):
            original = lightning.rebuilt_loader()
            if isinstance(original, DataLoader):
                self._stands_for_shuffle = original._plan().order == "any"
        self._engine = Engine(self._attributes())

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # This one attribute also applies to a pass that is under way.
        if name == "timeout" and "_engine" in vars(self):
            self._plan()

    def _attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ATTRIBUTES}

    def _plan(self) -> Plan:
        return self._engine.follow(self._attributes())

    def _describe_order(self, batch_sampler: object) -> tuple[bool, str | None]:
        """Whether order="any" accepts these batches, and any sign that their order is chosen."""
        plan = arguments.resolve(
            self._attributes() | {"order": None, "batch_sampler": batch_sampler}
        )
        return arguments.may_reorder(plan.keys, plan.dataset), plan.keys.chosen_by

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        adapter = _frameworks.adapter_for(self)
        self._engine.is_read_ahead = adapter.reading_ahead()
        self._plan()
        return adapter.iterate(self)

    def _next_pass(self) -> Iterator[Any]:
        """As in torch, persistent workers belong to one iterator, which each pass starts over."""
        if not self._engine.plan.workers.persistent:
            return DataLoader._get_iterator(self)
        if self._iterator is None:
            self._iterator = DataLoader._get_iterator(self)
        else:
            self._iterator._reset(self)
        return self._iterator  # type: ignore[no-any-return]

    def _get_iterator(self) -> Iterator[Any]:  # type: ignore[override]
        """An iterator with new workers. Some subclasses call this in place of `__iter__`."""
        if makes_threads(self._plan().workers.context):
            return base.Loader._get_iterator(self)
        self.check_worker_number_rationality()
        return Batches(self._engine)

    def __len__(self) -> int:
        if (plan := self._plan()).is_stream:
            self._engine.reported_length = len(plan.dataset)
        return plan.count_batches()

    def check_worker_number_rationality(self) -> None:
        """torch's warning of more workers than CPUs, which Ray actors are not limited to."""
        if base.HAS_TORCH and self.executor is None:
            super().check_worker_number_rationality()

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass, and tell the samplers and an iterable dataset."""
        if not isinstance(epoch, numbers.Integral):
            raise InvalidArgument(f"epoch must be an integer, not {epoch!r}")
        inner = getattr(self.batch_sampler, "sampler", self.sampler)
        stream = self.dataset if self._plan().is_stream else None
        self._engine.set_epoch(int(epoch), [self.batch_sampler, inner, stream])

    def stats(self) -> Stats:
        """What this loader has done so far."""
        return self._engine.stats()

    def state_dict(self) -> dict[str, Any]:
        """Where this loader is. `"epoch"` is the number of the pass to go on with."""
        return _frameworks.adapter_for(self).state_dict(self)

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next pass the rest of the stored one.

        Takes this rank's state, or the list of all ranks' states, which may be of another
        world size.
        """
        stored = ranks.narrowed(state_dict)
        if self._prepared:
            self._prepared.before_load(self, state.is_as_stock(stored))
        self._plan()
        self._engine.load(stored)

    def close(self) -> None:
        """Leave the feed and end the workers. A later pass joins again."""
        self._engine.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The rest is for the frameworks. `_frameworks.adapter.Loader` describes the methods.

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate replaces a loader unless this is true, so the loader prepares when asked."""
        if not self._prepared:
            _frameworks.prepare_if_asked(self)
        return self._prepared is not None

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    def _describe_sampling(self) -> Sampling:
        plan = self._plan()
        keys = plan.keys
        return Sampling(
            dataset=plan.dataset,
            is_stream=plan.is_stream,
            order=plan.order,
            output=plan.output,
            seed=plan.seed,
            gives_torch_batches=not (plan.share or plan.is_seeded_by_row),
            source=keys.source,
            sampler=keys.sampler,
            is_plain_random=keys.is_plain_random,
            generator=keys.torch_generators().get("own"),
            is_batched=keys.is_batched,
            batch_size=keys.batch_size,
            drop_last=keys.drop_last,
            padding=keys.padding,
        )

    def _describe_position(self) -> Position:
        epochs = self._engine.epochs
        return Position(epochs.number, epochs.is_loaded, bool(epochs.resumed))

    def _mark_last_batch(self, reads_ahead: bool) -> Iterator[tuple[Any, bool]]:
        engine, batches = self._engine, self._next_pass()
        if reads_ahead and isinstance(batches, Batches):
            yield from batches.marking_last()
            return
        for batch in batches:
            yield batch, bool(engine.epochs.current and engine.epochs.current.is_complete)

    def _save_state(self, is_pass_over: bool = False, is_as_stock: bool = False) -> dict[str, Any]:
        self._plan()
        return self._engine.save(is_pass_over, is_as_stock)


_ARGUMENTS = list(inspect.signature(DataLoader.__init__).parameters)[1:]
_ATTRIBUTES = [*(name for name in _ARGUMENTS if name != "shuffle"), "_stands_for_shuffle"]
TORCH_ARGUMENTS = _ARGUMENTS[: _ARGUMENTS.index("share")]
