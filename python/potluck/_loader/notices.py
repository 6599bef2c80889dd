"""Tells a job that asked to share when it does not, and why."""

import math
import time

from potluck._loader.feed import Feed
from potluck._loader.plan import Plan
from potluck._log import count, warn
from potluck._messages import Mismatch
from potluck._workers.check import Verdict
from potluck._workers.failure import Failure
from potluck.errors import NotSharingWarning

# A neighbour may come at any time. The pause between two looks doubles from one to the other.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 16.0


class Notices:
    def __init__(self) -> None:
        self.foreign_rows = 0
        """How many delivered rows were made by the workers of other trainers."""
        self._refusals: set[str] = set()
        self._has_left = False
        self._next_look, self._pause = 0.0, _FIRST_PAUSE

    def refused(self, plan: Plan, why: str) -> None:
        if why not in self._refusals:
            self._refusals.add(why)
            self._warn(plan, f"has no effect, and this loader works alone: {why}")

    def mismatched(self, plan: Plan, mismatch: Mismatch, plain_only: bool) -> None:
        assert plan.share
        why = explained(mismatch, plain_only)
        received = f"It had received {count(self.foreign_rows, 'row')} of other jobs"
        if not mismatch.must_leave:
            warn(
                f"share={plan.share.name!r}: two jobs in this loader's feed have begun to differ, "
                f"and the one that changed is being sent away: {why}. {received}, of which the "
                "latest may be wrong"
            )
        elif mismatch.was_admitted or not self._has_left:
            self._has_left = True
            self._warn(plan, f"no longer joins this loader to the other jobs: {why}. {received}")

    def look_for_neighbours(self, plan: Plan, feed: Feed, is_pass_over: bool) -> None:
        now = time.monotonic()
        if now < self._next_look and not (is_pass_over and self._next_look < math.inf):
            return
        self._next_look, self._pause = now + self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        if not feed.sharing or feed.sharing.endpoint:
            return
        if why := feed.session.why_alone(plan.keys.shard[1]):
            self._warn(plan, f"shares nothing with its neighbours, because {why}")

    def _warn(self, plan: Plan, text: str) -> None:
        assert plan.share
        self._next_look = math.inf
        warn(f"share={plan.share.name!r} {text}", NotSharingWarning)


def explained(mismatch: Mismatch, plain_only: bool) -> str:
    if mismatch.error:
        return Failure.unpack(mismatch.error, plain_only).summary
    if not mismatch.verdict:
        return "its workers die on samples that another job's workers prepare"
    verdict = Verdict.unpack(mismatch.verdict)
    if verdict.repeats:
        return f"with the same seed, their code gives another {verdict.difference}"
    return (
        f"{verdict.difference} differs between two tries with the same seed, so it cannot be "
        "compared. If only its value varies, and harmlessly, vouch for that with fingerprint="
    )
