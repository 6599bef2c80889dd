"""A tensor of a sample whose values are worked out only as they are written into a block."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class Unwritten:
    """Stands for a contiguous tensor of float32. No code of the user's ever gets one."""

    shape: tuple[int, ...]

    def write(self, into: NDArray[np.uint8], column_bytes: int) -> None:
        """`into` is its row of a column of that size."""
        raise NotImplementedError

    def tensor(self) -> Any:
        raise NotImplementedError
