"""Starts a sampler with torch's steps, in torch's order, and so that a resumed pass can repeat it.

torch calls `iter()` on the sampler and draws its workers' seed. With workers it then starts them,
calls `iter()` once more and reads at once. Without, it first reads when the loop asks for a batch.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from potluck._loader.keys import draw_seed
from potluck._loader.plan import Plan
from potluck._loader.sources.base import Epochs
from potluck._loader.state import State, pack, unpack
from potluck._random.seeding import mix
from potluck._workers.stateful import Tracker

# A resumed pass leaves these generators where its sampler took them. It puts the global ones back
# as they were, because restoring those is up to the script.
_LOADERS_OWN = {"own", "loader"}


class SamplerStart:
    def __init__(self, plan: Plan, epochs: Epochs, tracker: Tracker | None) -> None:
        self._keys, self._saved = plan.keys, epochs.resumed
        if self._saved:
            self._steps: list[str] = self._saved["steps"]
        elif plan.workers.persistent and epochs.base_seed is not None:
            self._steps = ["iter"]
        elif plan.seed is not None:
            self._steps = ["draw", "iter"]
        else:
            self._steps = ["iter", "draw", "iter"] if plan.workers.count else ["iter", "draw"]
        seed = None if plan.seed is None else mix("shuffle", plan.seed, epochs.number)
        self._source = self._keys.opened(seed, tracker)
        self._entries: Iterator[Any] = iter(())
        self._used: dict[str, dict[str, bytes]] = {"random": {}, "random_at_read": {}}
        """The generators that the steps and the first read have drawn from, as they were before."""
        self._before: dict[str, bytes] = {}
        self._after: dict[str, bytes] = {}
        """All the generators, before the steps and after them."""
        with self._noting("random"):
            for step in self._steps[:2]:
                if step == "iter":
                    self._entries = iter(self._source)
                else:
                    epochs.base_seed = draw_seed(self._keys.generator)

    def read(self) -> Iterator[list[Any]]:
        """The pass's batches. Call this once the workers have their copies of the dataset."""
        with self._noting("random_at_read"):
            if self._steps[2:]:
                self._entries = iter(self._source)
            return self._keys.batches(self._entries)

    @contextlib.contextmanager
    def _noting(self, stage: str) -> Iterator[None]:
        keys = self._keys
        trainers = keys.random_states()
        if self._saved:
            stored = {name: unpack(state) for name, state in self._saved.get(stage, {}).items()}
            keys.set_random_states(stored if stage == "random" else self._after | stored)
        before = keys.random_states() if self._saved else trainers
        yield
        after = keys.random_states()
        self._used[stage] = {name: state for name, state in before.items() if state != after[name]}
        if stage == "random":
            self._before, self._after = before, after
        if self._saved:
            keys.set_random_states({n: s for n, s in trainers.items() if n not in _LOADERS_OWN})

    def saved(self) -> State:
        """The generators' states from which a resumed pass repeats the sampler's order.

        A state from before the first read is stored only if the script had drawn from that
        generator since the steps. Otherwise repeating the steps leads to it.
        """
        first, at_read = dict(self._used["random"]), {}
        for name, state in self._used["random_at_read"].items():
            if state == self._after[name]:
                first[name] = self._before[name]
            else:
                at_read[name] = pack(state)
        random = {name: pack(state) for name, state in first.items()}
        return {"steps": self._steps, "random": random, "random_at_read": at_read}
