"""The sources of a loader's batches.

A *source* is a subclass of `Pass`. Its class methods say how it is shared, and each instance is one
pass, which owns its requests, its seeds and its stored progress. Only `source_of` tells them apart.
"""

from potluck._loader.plan import Plan
from potluck._loader.sources.any import AnyPass
from potluck._loader.sources.base import Pass
from potluck._loader.sources.drawn import DrawnPass
from potluck._loader.sources.fixed import FixedPass
from potluck._loader.sources.streams import EndlessPass, StreamPass


def source_of(plan: Plan) -> type[Pass]:
    if plan.is_stream:
        return EndlessPass if plan.order == "latest" else StreamPass
    if plan.order == "any":
        return DrawnPass if plan.keys.draws_with_replacement else AnyPass
    return FixedPass
