"""How long a trainer waits where one epoch ends and the next begins."""

import math
import statistics

from .crew import Crew, read_for_ever
from .datasets import IMAGENET_FILES

_BOUNDARIES = 2
# A loader may do its chores in the last `next()` or the second, so the pause spans a few batches.
_MARGIN = 3


def measure(job):
    length = math.ceil(IMAGENET_FILES / job.batch_size)
    with Crew(job, read_for_ever) as crew:
        (deliveries,) = crew.deliveries
        crew.wait(lambda: len(deliveries) >= _BOUNDARIES * length + _MARGIN, "reading")
    times = deliveries.times()
    firsts = [length * epoch for epoch in range(1, _BOUNDARIES + 1)]
    pauses = [times[first + _MARGIN - 1] - times[first - _MARGIN] for first in firsts]
    return {"pause_ms": statistics.mean(pauses) * 1e3, "first_batch_s": times[0] - crew.began}
