"""The one change that would help a dataset's loaders most.

`potluck doctor` measures running workers through their hub. When a script has ended there are
neither, so this judges by the totals alone, with the same limit for waiting.
"""

import os

from potluck import _native
from potluck._loader.tally import Tally

# A loop that waits for less of its time, or for fewer seconds in all, has little to gain.
_INPUT_BOUND, _LEAST_SECONDS = 0.1, 0.5
# Sending a sample from a worker can take as long as preparing one this cheap.
_CHEAP_SAMPLE_SECONDS = 1e-4
_WORKERS = "num_workers (dataloader_num_workers for the Hugging Face Trainer)"


def advice(tally: Tally, seconds: float, cache_hits: int) -> str:
    """`seconds` is how long the script has run since it first read a loader."""
    return _on_sharing(tally) or _on_waiting(tally, seconds, cache_hits)


def _on_sharing(tally: Tally) -> str | None:
    total = tally.total()
    if tally.wants_workers_to_share:
        # More workers would repeat a stream that does not divide itself among them.
        return f"A loader without workers is not shared: set {_WORKERS}" + " to 1" * tally.is_stream
    return tally.complaint if 2 * total.hits < total.delivered else None


def _on_waiting(tally: Tally, seconds: float, cache_hits: int) -> str:
    total, workers = tally.total(), tally.workers
    assert workers
    if total.waited_seconds < max(_INPUT_BOUND * seconds, _LEAST_SECONDS):
        return "That is too little for any change to gain much"
    starting = tally.starting_seconds if workers.count else 0
    if 2 * starting > total.waited_seconds:
        if tally.passes > 1 and not workers.persistent:
            return "Most of that was for new workers at the start of a pass: set persistent_workers"
        return "Most of that was for the first batch of a pass"
    if total.waited_seconds - starting < _CHEAP_SAMPLE_SECONDS * total.delivered:
        return "Its samples are too cheap for more workers or a cache to help"
    # More workers would repeat a stream that does not divide itself among them.
    if workers.count < (cpus := _own_cpus()) and not (tally.is_stream or workers.executor):
        return f"If CPUs are idle, raise {_WORKERS} from {workers.count} to as many as {cpus}"
    if cache_hits:
        return "It needs more CPUs, or cheaper samples"
    return (
        "Keep the work that is not random for later passes and runs: use --cache SIZE for images "
        "that Pillow decodes, or potluck.cache for other steps"
    )


def _own_cpus() -> int:
    """The ranks on one host divide its CPUs."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "").strip()
    return max(1, _native.cpus() // max(1, int(ranks) if ranks.isdecimal() else 1))
