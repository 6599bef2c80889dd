"""Keeps a shared loader without workers true to the trainer's own dataset.

Without workers torch reads that very object, so an edit shows in the next batch. Rows from a feed
were made earlier and by other processes. So the fingerprint is taken again before each batch.
"""

import time

from potluck._loader.feed import Feed

# A look may take this long even where a batch takes less.
_AFFORDABLE_SECONDS = 0.01
# One look can be slow by chance, as when it meets a garbage collection.
_SLOW_LOOKS = 4


class LiveDataset:
    def __init__(self, feed: Feed, batch_seconds: float) -> None:
        """`batch_seconds` is how long the trainer would take to prepare a batch itself."""
        self._is_unchanged = feed.is_unchanged
        self._budget, self._slow_looks = max(batch_seconds, _AFFORDABLE_SECONDS), 0

    def why_read_here(self) -> str | None:
        """Why the next batch and all later ones must come from the trainer's own dataset."""
        began = time.thread_time()
        if not self._is_unchanged():
            return "the script has changed the dataset, and the loader has no workers"
        is_slow = time.thread_time() - began > self._budget
        self._slow_looks = self._slow_looks + 1 if is_slow else 0
        if self._slow_looks >= _SLOW_LOOKS:
            return (
                "looking for edits to the dataset takes longer than preparing a batch. With "
                "num_workers=1 there is no need to look"
            )
        return None
