"""The caller's side of a shared model."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from potluck import _fingerprint, _native
from potluck._native import ModelClient, ModelSpec, PackedRows
from potluck._support import log, worker_info
from potluck._workers.failure import Failure
from potluck.batching import _host
from potluck.batching._options import batch_options, nanoseconds
from potluck.batching._recipe import write_recipe
from potluck.batching._rows import pack, unpack
from potluck.errors import Cancelled, InvalidArgument

if TYPE_CHECKING:
    from potluck.batching._async_calls import AsyncCalls

# How long the model's process may ignore pings before it is replaced.
_PATIENCE_NS = 10_000_000_000


class _Description(NamedTuple):
    """What a copy of a `SharedModel` needs in another process."""

    name: str
    identity: bytes
    recipe: bytes
    options: tuple[int, int, int, list[int], bool]
    retry_time: int


@dataclass
class _Connections:
    """The connections of one process. A thread that pops a client has it to itself."""

    pid: int = field(default_factory=os.getpid)
    keep_alive: _native.ModelKeepAlive | None = None
    idle: list[ModelClient] = field(default_factory=list)
    idle_async: list[ModelClient] = field(default_factory=list)
    loops: "dict[object, AsyncCalls]" = field(default_factory=dict)


class SharedModel:
    """A model that is loaded once on this host, and called like a function from any process.

    The first call runs `load()` in a process of its own. It returns a callable from batch to
    batch, whose rows must not depend on each other. Concurrent calls are merged into batches.
    Processes share the model if `name` and the fingerprint of `load` are equal; `fingerprint`
    replaces the latter with your word. See docs/shared-models.md for the other options.
    """

    def __init__(
        self,
        name: str,
        load: Callable[[], Callable[[Any], Any]],
        *,
        max_batch_size: int = 256,
        batch_timeout: float = 0.0,
        max_enqueued_batches: int = 10,
        allowed_batch_sizes: Iterable[int] | None = None,
        split: bool = True,
        retry_time: float = 60.0,
        fingerprint: str | None = None,
    ) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise InvalidArgument(f"the name of a model must be printable text, not {name!r}")
        if not callable(load):
            raise InvalidArgument(f"load must be a function that returns the model, not {load!r}")
        options = batch_options(
            max_batch_size, batch_timeout, max_enqueued_batches, allowed_batch_sizes, split
        )
        retry_ns = nanoseconds("retry_time", retry_time)
        recipe = write_recipe(load)
        identity = _identify(name, load, fingerprint)
        self.__setstate__(_Description(name, identity, recipe, options, retry_ns))
        # A model's process may import the module that makes its SharedModel. It must not count
        # as a user then, or it would never exit.
        if not _host.is_model_process:
            self._connections.keep_alive = self._spec.keep_alive()
            if self._spec.has_namesake():
                log.say(f"a different model is also named {name!r}; the two are not shared")

    def __getstate__(self) -> _Description:
        return self._description

    def __setstate__(self, description: _Description) -> None:
        self._description = description
        name, identity, recipe, options, retry_time = description
        command = _host.command()
        self._spec = ModelSpec(name, identity, recipe, command, options, retry_time, _PATIENCE_NS)
        self._connections = _Connections()
        self._closed = False

    def __potluck_fingerprint__(self) -> tuple[str, bytes]:
        return self._description.name, self._description.identity

    def __repr__(self) -> str:
        return f"SharedModel({self._description.name!r})"

    def __call__(self, inputs: Any) -> Any:
        """Returns the model's output for these rows: nested arrays or tensors, batch axis first."""
        packed = pack(inputs, "the input")
        idle = self._own_connections().idle
        client = self._borrow(idle, one_at_a_time=True)
        try:
            worker_info.has_called_model = True
            outcome = client.call(packed, worker_info.is_probing)
            idle.append(client)
        finally:
            # Closing the connection is what cancels an interrupted call. So the traceback of a
            # KeyboardInterrupt must not keep the client alive through this frame.
            del client
        return _result(outcome)

    async def call_async(self, inputs: Any) -> Any:
        """The same call, for asyncio. Do not change `inputs` until it returns."""
        import asyncio

        from potluck.batching._async_calls import AsyncCalls

        packed = pack(inputs, "the input")
        connections, loop = self._own_connections(), asyncio.get_running_loop()
        if loop not in connections.loops:
            connections.loops[loop] = AsyncCalls(
                self._borrow(connections.idle_async, one_at_a_time=False), self._spec.queue_size()
            )
        try:
            return _result(await connections.loops[loop].call(packed))
        finally:
            _retire(connections, loop)

    def stats(self) -> dict[str, Any] | None:
        """What `potluck status --json` shows for this model, or None if it is not running."""
        status = self._spec.status()
        if status is None:
            return None
        stats: dict[str, Any] = json.loads(status)
        stats["batch_sizes"] = {int(size): n for size, n in stats["batch_sizes"].items()}
        return stats

    def close(self) -> None:
        """Stops being a user of the model. Calls in flight finish; later ones are `Cancelled`."""
        self._closed = True
        connections, self._connections = self._connections, _Connections()
        connections.keep_alive = None
        connections.idle.clear()
        connections.idle_async.clear()

    def __enter__(self) -> "SharedModel":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _own_connections(self) -> _Connections:
        if self._closed:
            raise Cancelled(f"{self!r} is closed")
        if self._connections.pid != os.getpid():
            self._connections = _Connections()
        return self._connections

    def _borrow(self, idle: list[ModelClient], one_at_a_time: bool) -> ModelClient:
        try:
            return idle.pop()
        except IndexError:
            return ModelClient(self._spec, one_at_a_time)


def _retire(connections: _Connections, loop: object) -> None:
    """Lets go of a loop when its last call has ended, as it may never run again."""
    calls = connections.loops[loop]
    if not calls.waiters:
        del connections.loops[loop]
        if calls.stop():
            connections.idle_async.append(calls.client)
        del calls.client


def _result(outcome: Any) -> Any:
    if type(outcome) is PackedRows:
        return unpack(outcome)
    raise Failure.unpack(outcome).exception() if isinstance(outcome, bytes) else outcome


def _identify(name: str, load: object, vouched: str | None) -> bytes:
    if vouched is not None:
        if not isinstance(vouched, str):
            raise InvalidArgument(f"fingerprint must be a string, not {vouched!r}")
        return b"vouched " + ascii(vouched).encode()
    found = _fingerprint.fingerprint(load, "load")
    if found.opaque is None:
        return found.digest
    log.warn(
        f"the model {name!r} is not shared with other jobs: {found.opaque}. "
        "Pass fingerprint= to vouch that it is the same everywhere."
    )
    return os.urandom(16)
