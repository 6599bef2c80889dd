"""A trainer that runs the lines of Python on its standard input, and answers each in JSON.

It hides torch, so it starts in a fraction of a second and also shows that Potluck needs none.
"""

import json
import os
import sys
import time
import traceback

sys.modules["torch"] = None

import samples  # noqa: E402
from potluck import DataLoader  # noqa: E402


def make(dataset, **options):
    global loader, batches, passes
    if "collate_fn" in options:
        options["collate_fn"] = getattr(samples, options["collate_fn"])
    options = {"batch_size": 8, "shuffle": True, "num_workers": 1, "share": "test", **options}
    loader, batches, passes = DataLoader(samples.Samples(**dataset), **options), None, []


def read(count=1, pause=0.0):
    """Read batches, going on into the next pass if need be."""
    global batches
    while count:
        if batches is None:
            batches = iter(loader)
            passes.append([])
        if (batch := next(batches, None)) is None:
            batches = None
            continue
        passes[-1] += samples.rows_of(batch)
        if hasattr(batch[2], "fill"):
            batch[2].fill(-1)
        count -= 1
        time.sleep(pause)


def finish(total=1, pause=0.0):
    """Read until `total` passes are complete, and return them."""
    while len(passes) < total or len(passes[-1]) < len(loader.dataset):
        read(1, pause)
    return passes


def forever(report):
    """Check pass after pass, and note the time of each batch in the file `report`."""
    with open(report, "a", buffering=1) as file:
        while not os.path.exists(report + ".stop"):
            for _ in range(len(loader)):
                read(1, 0.002)
                print(time.monotonic(), file=file)
            with open(report + ".fds", "a") as descriptors:
                print(len(os.listdir("/proc/self/fd")), file=descriptors)
            del passes[:-4]
            samples.assert_exact(passes, len(loader.dataset))
    return True


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            answer = {"value": eval(line)}
        except Exception as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer, default=vars), flush=True)
