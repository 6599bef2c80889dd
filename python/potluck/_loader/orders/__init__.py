"""The orders. Each is a kind of pass, which owns its requests, its seeds and its stored state."""

from potluck._loader.orders.any import AnyPass
from potluck._loader.orders.base import Pass
from potluck._loader.orders.drawn import DrawnPass
from potluck._loader.orders.fixed import FixedPass
from potluck._loader.orders.streams import LatestPass, StreamPass
from potluck._loader.plan import Plan


def pass_class(plan: Plan) -> type[Pass]:
    fixed = StreamPass if plan.is_stream else FixedPass
    free = DrawnPass if plan.is_drawn else AnyPass
    return {"any": free, "fixed": fixed, "latest": LatestPass}[plan.order]
