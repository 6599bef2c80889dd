"""Finds out whether `__getitems__` makes a sample the same way in any batch.

Most such methods only save time. But one may pad its samples to the longest, or draw one image size
for all of them, and then the samples of two batches do not fit together.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from potluck._samples.codec import ANY_OBJECT
from potluck._samples.compare import differences
from potluck._workers.recipe import describe


class Batching(NamedTuple):
    """If neither field is set, the method draws its random numbers for a whole batch at once."""

    is_separable: bool = False
    """Whether a batch is exactly what fetching its samples one after the other gives."""
    dependent: str | None = None
    """A field that changes with the other samples in its batch, and not with the seed."""


def try_batching(
    fetch: Callable[[list[Any]], Any], seed: Callable[[int], None], keys: list[Any]
) -> Batching:
    def made(batches: list[list[Any]], number: int) -> list[Any]:
        seed(number)
        return [ANY_OBJECT.copied(sample) for batch in batches for sample in fetch(batch)]

    try:
        together, apart = made([keys], 1), made([[key] for key in keys], 1)
        if not (changed := _fields(together, apart)):
            return Batching(is_separable=True)
        random = _fields(together, made([keys], 2))
        fixed = (describe(keys[row]) + it for it, row in changed.items() if it not in random)
        return Batching(dependent=next(fixed, None))
    except Exception:
        # The pass will report the sample that fails.
        return Batching()


def _fields(ours: list[Any], theirs: list[Any]) -> dict[str, int]:
    """The path of each field that differs, with a row in which it does."""
    return {
        found.path: row
        for row, pair in enumerate(zip(ours, theirs, strict=True))
        for found in differences(*pair, "")
    }
