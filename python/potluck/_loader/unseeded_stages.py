"""Finds the stages of a WebDataset pipeline that give other samples in every run.

Comparing with another job would show that too. But this can name the setting, and needs no company.
"""

import sys
from typing import Any

from potluck._objects.classes import lineage
from potluck._objects.search import search
from potluck._objects.webdataset import shuffles

_RESAMPLE = "Begin a DataPipeline with ResampledShards(urls, seed=..., deterministic=True)"


def why_unrepeatable(dataset: object) -> str | None:
    if "webdataset" not in sys.modules:
        return None
    why = next(filter(None, map(_objection, search(dataset).values)), None)
    return why and f"the stream does not repeat, since {why}"


def _objection(stage: Any) -> str | None:
    names = lineage(type(stage))
    if "webdataset.FilterFunction" in names:
        arguments = shuffles(stage)
        if arguments is not None and all(arguments.get(it) is None for it in ("seed", "rng")):
            return (
                "WebDataset seeds its shuffle by the clock. Use .shuffle(size, seed=...), or "
                "webdataset.detshuffle(size, seed=...)"
            )
        if stage.f is sys.modules["webdataset.shardlists"].resampled_:
            return f"webdataset.resampled has no seed. {_RESAMPLE}"
    if "webdataset.ResampledShards" in names and not stage.deterministic:
        return f"WebDataset resamples its shards by the clock. {_RESAMPLE}"
    if "webdataset.DirectoryShardList" in names:
        return "WebDataset hands each shard in a directory to only one reader. List the shards"
    return None
