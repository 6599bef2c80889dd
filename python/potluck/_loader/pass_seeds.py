"""The seed of a shared pass.

Two loaders or ranks of one job get the same seed exactly if torch would give them the same random
draws. Scripts rely on both halves of that: ranks need their own augmentations, and two loaders of
images and masks that are seeded alike need the same crops.
"""

import hashlib
import os

from potluck._frameworks.ranks import own_rank
from potluck._loader.connection import FeedConnection
from potluck._loader.plan import Plan
from potluck._random.seeding import mix

_REMEMBERED = 4096

_agreed: dict[int, int] = {}
"""The seeds of this process's latest passes, by a hash of their generators. Two loaders that draw
alike may be in different feeds, whose hubs cannot give them the same seed."""
os.register_at_fork(after_in_child=_agreed.clear)


def own_seed(plan: Plan, connection: FeedConnection, seed: int) -> int:
    """The seed of a job without company. `seed` comes from what torch draws for its workers."""
    return mix(seed, _generators(plan, connection)) if own_rank().world_size > 1 else seed


def agreed_seed(plan: Plan, connection: FeedConnection, number: int, first_batch: int) -> int:
    """The seed that all jobs use for this pass. `first_batch` is a checksum of its indices."""
    connection.history.passes += 1
    connection.passes_of_workers += 1
    shape = plan.keys.shard[0], plan.workers.count, plan.keys.batch_size
    # Without workers all loaders draw in turn from one set of generators, so no two passes match.
    turn = connection.passes_of_workers if plan.workers.count else connection.history.passes
    start = mix(_generators(plan, connection), *shape, first_batch)
    generators = mix(start, turn)
    # Ranks that draw alike must propose the same seed, since the hub that would match them up may
    # end between their passes. In company the job's number goes into it. Otherwise the job could
    # repeat an augmentation that it has already received from another job with the same seed.
    own = mix(start, number, own_rank().job if connection.has_had_company() else 0)
    rank = own_rank().number if plan.keys.rank is None else plan.keys.rank
    agreed = connection.agree_on_seed(_agreed.get(generators, own), generators, rank)
    if not plan.workers.count:
        return agreed
    if len(_agreed) >= _REMEMBERED:
        del _agreed[next(iter(_agreed))]
    return _agreed.setdefault(generators, agreed)


def _generators(plan: Plan, connection: FeedConnection) -> str:
    """A digest of the generators that torch's loader would have the dataset draw from."""
    trainers = b"" if plan.workers.count else b"".join(plan.keys.random_states().values())
    return connection.first_draws() + hashlib.blake2b(trainers).hexdigest()
