"""The public face of the loader."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from potluck._frameworks import callers, lightning, ranks
from potluck._loader import arguments, base, sampling, state
from potluck._loader.engine import Batches, Engine
from potluck._loader.feed import History
from potluck._loader.identity import identify
from potluck._loader.stats import Stats
from potluck.errors import InvalidArgument

if TYPE_CHECKING:
    from potluck._frameworks.accelerate import Prepared

_Sample = TypeVar("_Sample", covariant=True)
_Self = TypeVar("_Self")


class DataLoader(base.Loader[_Sample]):
    """torch's DataLoader, for jobs that prepare their samples together.

    The arguments up to `in_order` are torch's. docs/reference.md has the details of the rest.

    Args:
        share: Loaders with this name and the same dataset pool their workers and samples.
        order: "any" shares at any offset and speed, "fixed" keeps the sampler's order, and
            "latest" reads an endless stream. The default is "any" for a shared, unseeded shuffle.
        seed: Makes the order and the bytes depend on nothing but this, the pass and the position.
        window: How much memory the feed's newest samples may take.
        fingerprint: Vouches that all loaders with this text have the same dataset.
        on_error: "raise", or "skip" to substitute another sample for one that fails.
        output: "torch", "numpy" or "jax".
        executor: "ray" runs the workers as actors on a Ray cluster.
        endpoint: "host:port" or "auto", to share across hosts. The default is POTLUCK_ENDPOINT.
    """

    timeout: Any = callers.NotForCopying()
    _prepared: "Prepared | None" = None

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
        window: int | str = "1GiB",
        fingerprint: str | None = None,
        on_error: str = "raise",
        output: str | None = None,
        executor: str | None = None,
        endpoint: str | None = None,
    ) -> None:
        for_torch: dict[str, Any] = {
            "dataset": dataset,
            "batch_size": batch_size,
            "shuffle": shuffle,
            "sampler": sampler,
            "batch_sampler": batch_sampler,
            "num_workers": num_workers,
            "collate_fn": collate_fn,
            "pin_memory": pin_memory,
            "drop_last": drop_last,
            "timeout": timeout,
            "worker_init_fn": worker_init_fn,
            "multiprocessing_context": multiprocessing_context,
            "generator": generator,
            "prefetch_factor": prefetch_factor,
            "persistent_workers": persistent_workers,
            "pin_memory_device": pin_memory_device,
            "in_order": in_order,
        }
        arguments.check_torch_arguments(for_torch)
        super().__init__(**for_torch)
        # Under the arguments' own names, because Lightning rebuilds a loader from its attributes.
        self.share = arguments.text("share", share)
        self.order = order
        self.seed = arguments.seed(seed)
        self.window = window
        self.fingerprint = arguments.text("fingerprint", fingerprint)
        self.on_error = arguments.choice("on_error", on_error, "raise", "skip")
        self.output = output
        self.executor = arguments.executor(executor, num_workers)
        self.endpoint = endpoint
        arguments.window_bytes(window)
        arguments.endpoint(self)
        arguments.check_combinations(self)
        self._output = arguments.output(output, pin_memory)
        self._order = arguments.order(self)
        self._identity = identify(dataset, self.fingerprint)
        self._engine = Engine(self._order)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        lightning.before_pass(self, callers.caller_of(self), self._engine.epochs.number)
        return self._prepared.run(self, Batches(self)) if self._prepared else Batches(self)

    def __len__(self) -> int:
        if arguments.is_stream(self.dataset):
            samples = len(self.dataset)  # type: ignore[arg-type]
            return base.count_batches(samples, self.batch_size or 1, self.drop_last)
        return len(sampling.index_sampler(self))

    def check_worker_number_rationality(self) -> None:
        """torch warns of more workers than CPUs. A feed wakes only as many as help."""

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate replaces a loader unless this is true, so its asking prepares this one."""
        caller = callers.caller_of(self)
        asker = callers.module_of(caller), caller.f_code.co_name
        if not self._prepared and asker == ("accelerate.accelerator", "prepare_data_loader"):
            from potluck._frameworks.accelerate import Prepared

            given = caller.f_locals
            self._prepared = Prepared(self, given["self"], given["device_placement"])
        return self._prepared is not None

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass, and tell the samplers and an iterable dataset."""
        if not isinstance(epoch, numbers.Integral):
            raise InvalidArgument(f"epoch must be an integer, not {epoch!r}")
        self._engine.epochs.set_epoch(int(epoch))
        inner = getattr(self.batch_sampler, "sampler", self.sampler)
        stream = self.dataset if arguments.is_stream(self.dataset) else None
        for listener in (self.batch_sampler, inner, stream):
            if hasattr(listener, "set_epoch"):
                listener.set_epoch(epoch)

    def stats(self) -> Stats:
        """What this loader has done so far."""
        return self._engine.stats()

    def state_dict(self) -> dict[str, Any]:
        """Where this loader is. `"epoch"` is the number of the pass to go on with.

        Lightning asks every rank and stores only the first's answer, so it gets all ranks' states.
        """
        if self._prepared and self._prepared.state_before_lookahead:
            return self._prepared.state_before_lookahead
        caller = callers.caller_of(self)
        if lightning.is_calling(caller):
            return ranks.gathered(self._own_state(lightning.has_ended_epoch(caller)))
        return self._own_state(is_pass_over=False)

    def _own_state(self, is_pass_over: bool) -> dict[str, Any]:
        epochs = self._engine.epochs
        progress = None if is_pass_over else epochs.progress()
        is_running = progress and not epochs.resumed and epochs.current
        number = epochs.current.number if is_running and epochs.current else epochs.number
        return state.write(self, self._order, self._identity, number, progress)

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next pass the rest of the stored one.

        Takes this rank's state, or the list of all ranks' states, which may be of another
        world size.
        """
        own = state.read(ranks.narrowed(state_dict), self, self._order, self._identity)
        if self._prepared:
            self._prepared.state_before_lookahead = None
        epochs = self._engine.epochs
        epochs.number, epochs.resumed, epochs.current = own["epoch"], own["progress"], None
        cursor = own["cursor"] and tuple(own["cursor"])
        self._engine.membership.resume(History(cursor, own["feed_passes"]))
        if own["generator"]:
            sampling.set_random_states(self, {"own": state.unpack(own["generator"])})

    def close(self) -> None:
        """Leave the feed and end the workers. A later pass joins again."""
        self._engine.stats()
        self._engine.membership.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
