"""Runs many calls over one connection, on an asyncio event loop."""

import asyncio
import collections
from typing import Any

from potluck._native import ModelClient, PackedRows
from potluck._support import worker_info


class AsyncCalls:
    """The calls of the running loop. At most `max_rows` rows are sent at a time, which bounds the
    shared memory. The other calls wait here."""

    def __init__(self, client: ModelClient, max_rows: int) -> None:
        self.client = client
        self.waiters = 0
        self._loop = asyncio.get_running_loop()
        self._free_rows = max_rows
        self._unsent: collections.deque[tuple[PackedRows, asyncio.Future[Any]]] = (
            collections.deque()
        )
        self._sent: dict[int, tuple[int, asyncio.Future[Any]]] = {}
        self._timer: asyncio.Handle | None = None
        self._watched: int | None = None

    async def call(self, inputs: PackedRows) -> Any:
        future = self._loop.create_future()
        self._unsent.append((inputs, future))
        # Sending waits for the loop's next turn, so that calls which start together share a write.
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_soon(self._advance)
        self.waiters += 1
        try:
            return await future
        finally:
            self.waiters -= 1

    def stop(self) -> bool:
        """Leaves the loop, and says whether the client is free of cancelled calls."""
        if self._timer is not None:
            self._timer.cancel()
        if self._watched is not None:
            self._loop.remove_reader(self._watched)
        self._timer = self._watched = None
        return not self._sent

    def _advance(self) -> None:
        # The client may replace its socket, and the loop must not be watching it then.
        self.stop()
        self._submit()
        self.client.advance(self._finish)
        self._submit()
        if self._sent:
            self._watched = self.client.descriptor()
            self._timer = self._loop.call_later(self.client.idle_seconds(), self._advance)
            if self._watched is not None:
                self._loop.add_reader(self._watched, self._advance)

    def _finish(self, call: int, outcome: Any) -> None:
        rows, future = self._sent.pop(call)
        self._free_rows += rows
        if not future.done():
            future.set_result(outcome)

    def _submit(self) -> None:
        while self._unsent:
            inputs, future = self._unsent[0]
            rows = inputs.count
            if self._sent and rows > self._free_rows:
                return
            self._unsent.popleft()
            if future.done():
                continue
            try:
                worker_info.has_called_model = True
                self._sent[self.client.submit(inputs, worker_info.is_probing)] = rows, future
                self._free_rows -= rows
            except Exception as error:
                future.set_result(error)
