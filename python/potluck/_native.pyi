from collections.abc import Callable
from typing import final

import numpy as np
from numpy.typing import NDArray

__version__: str

def digest_bytes(data: bytes) -> bytes: ...
def digest_array(data: NDArray[np.uint8]) -> bytes: ...

@final
class PlainHasher:
    saw_local_path: bool
    def __new__(
        cls, local_names: set[str], simplify: Callable[[object], object]
    ) -> PlainHasher: ...
    def digest(self, value: object) -> bytes | None: ...
