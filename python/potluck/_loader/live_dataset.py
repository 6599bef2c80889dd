"""Keeps a shared loader without workers true to the trainer's own dataset.

Without workers torch reads that very object, so an edit shows in the next batch. Rows from a feed
were made earlier and by other processes. So the fingerprint is taken again before each batch.
"""

import time

from potluck._loader.connection import FeedConnection

# Taking the fingerprint may take this long, even where preparing a batch takes less.
_AFFORDABLE_SECONDS = 0.01
# It must be too slow this often in a row, since once can be chance, such as a garbage collection.
_SLOW_LOOKS = 4


class LiveDataset:
    def __init__(self, connection: FeedConnection, batch_seconds: float) -> None:
        """`batch_seconds` is how long the trainer would take to prepare a batch itself."""
        self._connection = connection
        self._budget, self._slow_looks = max(batch_seconds, _AFFORDABLE_SECONDS), 0

    def check(self) -> None:
        """Restarts the pass in the trainer's own process, if the feed's rows will no longer do."""
        began = time.thread_time()
        if not self._connection.is_unchanged():
            why = "the script has changed the dataset, and the loader has no workers"
            self._connection.note("needs own process", why)
        is_slow = time.thread_time() - began > self._budget
        self._slow_looks = self._slow_looks + 1 if is_slow else 0
        if self._slow_looks >= _SLOW_LOOKS:
            why = (
                "looking for edits to the dataset takes longer than preparing a batch. With "
                "num_workers=1 there is no need to look"
            )
            self._connection.note("needs own process", why)
