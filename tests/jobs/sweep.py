"""What the unedited sweep scripts have in common. They run as `SCRIPT FOLDER LR BATCH_SIZE`."""

import argparse
import functools
import os
import time
from pathlib import Path

ROWS, EPOCHS, JOBS = 768, 2, 2

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("lr", type=float)
parser.add_argument("batch_size", type=int)


def count_call(folder):
    """The size of this file is the number of calls, by all processes."""
    log = os.open(f"{folder}/calls", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(log, b".")
    os.close(log)


@functools.cache
def meet(folder, stage):
    """Waits for the other job, once. These jobs are so short that they might not overlap at all."""
    (folder / f"{stage}-{os.getpid()}").touch()
    while len(list(folder.glob(f"{stage}-*"))) < JOBS:
        time.sleep(0.01)
