"""Finds out whether a call drew random numbers, and whether its result depends on them."""

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from potluck._samples.compare import Difference, differences
from potluck._seeding import Seeder


class Draws:
    """Notes the state of the global generators and of `held` ones, to see whether it changes."""

    def __init__(self, held: list[Any]) -> None:
        torch = sys.modules.get("torch")
        generators = [random, np.random, *([torch.default_generator] if torch else []), *held]
        self._before = [(generator, _state(generator)) for generator in generators]

    def undo(self, restore: bool) -> bool:
        """Return whether anything was drawn. If `restore`, the next draws repeat those."""
        drawn = [(each, state) for each, state in self._before if not _is_same(_state(each), state)]
        if restore:
            for generator, state in drawn:
                _set_state(generator, state)
        return bool(drawn)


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


def _state(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        # It has no state to look at, so every call may have drawn from it.
        return object()
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        return _bits(generator).state
    return generator.get_state().numpy()


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.SystemRandom):
        return
    if generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
        _bits(generator).state = state
    else:
        generator.set_state(sys.modules["torch"].from_numpy(state))


def _is_same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, dict):
        return all(_is_same(value, theirs.get(name)) for name, value in ours.items())
    if isinstance(ours, np.ndarray):
        return isinstance(theirs, np.ndarray) and ours.tobytes() == theirs.tobytes()
    return bool(ours == theirs)
