"""Jobs that are patched as `potluck run` patches them, but forked, which saves importing torch."""

import os

import torch

from forked import together
from potluck._commands.run import loaders


def under_run(job, count=1, **options):
    """Like `together`. `options` are the command's, such as `share="s"`."""

    def patched(number, meet):
        for name, value in ({"share": ""} | options).items():
            os.environ[f"POTLUCK_RUN_{name.upper()}"] = value
        # The command notices a seed by comparing it with the random one that torch starts with.
        torch.seed()
        loaders.patch(torch.utils.data.dataloader)
        return job(number, meet)

    return together(patched, count)
