"""Finds out whether a call drew random numbers, and whether its result depends on them."""

import random
from collections.abc import Callable
from typing import Any

from potluck import _generators
from potluck._samples.compare import Difference, differences
from potluck._seeding import Seeder


class Draws:
    """Notes the state of the global generators and of `held` ones, to see whether it changes."""

    def __init__(self, held: list[Any]) -> None:
        generators = [*_generators.global_generators(), *_generators.held(held)]
        self._before = [(each, each.signature(), each.get_state()) for each in generators]
        # This kind has no state to look at, so every call may have drawn from it.
        self._is_blind = any(isinstance(each, random.SystemRandom) for each in held)

    def undo(self, restore: bool) -> bool:
        """Return whether anything was drawn. If `restore`, the next draws repeat those."""
        drawn = [(each, state) for each, known, state in self._before if each.signature() != known]
        if restore:
            for generator, state in drawn:
                generator.set_state(state)
        return bool(drawn) or self._is_blind


def seed_dependence(
    call: Callable[[], Any], result: Any, roots: list[Any], seeds: range
) -> Difference | None:
    """Run `call` under each seed, and return the first way in which it differs from `result`."""
    seeder = Seeder(*roots)
    with seeder.preserved():
        for seed in seeds:
            seeder.seed(seed)
            if found := differences(result, call(), "result"):
                return found[0]
    return None
