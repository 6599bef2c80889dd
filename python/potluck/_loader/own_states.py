"""The part of a stored state that belongs to a stateful dataset or sampler and outlasts a pass.

Where they are within a pass is part of that pass's progress.
"""

from potluck._loader.orders.base import Epochs
from potluck._loader.plan import Plan
from potluck._loader.state import State, pack_place, unpack_place
from potluck._workers.stateful import Place, Tracker


def save(plan: Plan, epochs: Epochs, is_within_pass: bool) -> State:
    if epochs.own_states is not None:
        return epochs.own_states
    ended = epochs.current.final_places() if epochs.current and not is_within_pass else []
    places, states = {}, {}
    if not plan.is_stream or plan.workers.count:
        places["dataset"] = _unread_place(plan.dataset)
    if not is_within_pass and not (plan.is_stream and plan.workers.count):
        places["iterated"] = ended[0] if ended else _unread_place(_iterated(plan))
    elif ended and plan.workers.persistent:
        states["workers"] = list(map(pack_place, ended))
    return states | {name: pack_place(place) for name, place in places.items() if any(place)}


def load(plan: Plan, epochs: Epochs, states: State | None) -> None:
    """This acts at once, so that a `set_epoch` that the script calls next is not undone."""
    if not states:
        return
    epochs.own_states = states
    generators = plan.keys.random_states()
    for name, owner in ("dataset", plan.dataset), ("iterated", _iterated(plan)):
        if name in states:
            Tracker.at(owner, unpack_place(states[name])).restore()
    plan.keys.set_random_states(generators)


def _unread_place(owner: object) -> Place:
    try:
        return Place(Tracker(owner).mark())
    except (AttributeError, KeyError, TypeError):
        if not hasattr(owner, "__iter__"):
            raise
        # An iterable may make its state in `__iter__`, and this copy has never been iterated.
        return Place()


def _iterated(plan: Plan) -> object:
    return plan.dataset if plan.is_stream else plan.keys.innermost
