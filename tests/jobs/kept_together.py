"""Runs an unedited training script, and makes it wait for the other job every few steps.

It runs as `kept_together.py FOLDER SCRIPT ARGUMENTS`. Both jobs must take equally many steps.
"""

import itertools
import runpy
import sys
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_pre_hook

from jobs.sweep import meet

STEPS_APART = 16


def before_step(*_):
    meet(folder, f"stretch{next(steps) // STEPS_APART}")


if __name__ == "__main__":
    folder, script, steps = Path(sys.argv[1]), Path(sys.argv[2]), itertools.count()
    register_optimizer_step_pre_hook(before_step)
    sys.argv, sys.path[0] = sys.argv[2:], str(script.parent)
    runpy.run_path(str(script), run_name="__main__")
