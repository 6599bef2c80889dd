"""`on_error="skip"`: substitutes for the samples that fail in one pass."""

import logging

import numpy as np

from potluck._loader.sources.base import Pass, Ticket
from potluck._support.log import say
from potluck._support.messages import Origin
from potluck._workers.failure import Failure
from potluck.errors import PotluckError

# A pass gives up once this many more substitutes have failed than have worked. They are random
# draws, so with 30% bad samples that happens in about one pass in a billion.
_LEAD_TO_GIVE_UP = 24
_LOGGED_PER_PASS = 20


class Skipper:
    def __init__(self, current: Pass) -> None:
        self._pass = current
        self._tried = 0
        self._failed = 0

    def substitutes(self, ticket: Ticket, attempt: int, failures: dict[int, Failure]) -> Origin:
        """For each failed position of a batch, a key of the same shard and a fresh seed."""
        self._failed += len(failures) if attempt else 0
        if 2 * self._failed - self._tried >= _LEAD_TO_GIVE_UP or attempt >= 4 * _LEAD_TO_GIVE_UP:
            last = next(iter(failures.values()))
            raise PotluckError(
                f"on_error='skip' gives up, because most samples fail: so did {self._failed} of "
                f"{self._tried} substitutes. For one, {last.summary}"
            ) from last.exception()
        substitutes = Origin([], [])
        for position, failure in failures.items():
            self._tried += 1
            if self._tried <= _LOGGED_PER_PASS:
                rest = "; later ones in this pass are only counted" * (
                    self._tried == _LOGGED_PER_PASS
                )
                say(f"skipped a sample: {failure.summary}{rest}", logging.WARNING)
            seed = self._pass.seed_for("substitute", ticket.position + position, attempt)
            spares = self._pass.spares()
            key = spares[seed % len(spares)]
            substitutes.keys.append(int(key) if type(key) is np.uint32 else key)
            substitutes.seeds.append(seed)
        return substitutes
