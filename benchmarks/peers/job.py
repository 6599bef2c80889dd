"""What one run is asked to do."""

import os
from dataclasses import dataclass
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
MIB = 1 << 20
BATCH = 64
SIDE = 224
READY_SHAPES = {"large": (BATCH, SIDE, SIDE, 3), "small": (BATCH, 256)}
# What a peer keeps for trainers that lag. More only costs it memory here.
PEER_CACHE = 256 * MIB


@dataclass(frozen=True)
class Job:
    data: str
    """A name in `datasets.build`."""
    trainers: int = 1
    batch_size: int | None = BATCH
    """None where each item is a whole batch."""
    shared: bool = False
    """Whether Potluck is given `share=`."""
    window: int | None = None
    """Potluck's window, if not its default."""
    loader: str = ""
    setting: int = 0
    """The one number that is tuned: see `loaders.LOADERS`."""
    seconds: float = 0
    settles: bool = True
    """Whether warming up lasts until memory has stopped growing."""
    images: Path = Path()
    scratch: Path = Path()

    @property
    def is_ready_made(self):
        return self.data in READY_SHAPES
