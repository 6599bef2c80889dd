"""The trainer's side of its workers' lanes. A lane is one worker's sequence of batches.

As in torch, batch k goes to worker k mod W, whose generators go on from batch to batch.
"""

from potluck._loader.state import pack, unpack
from potluck._support.messages import Lane
from potluck._workers.lane import LaneState


class Lanes:
    """The lanes during one pass."""

    def __init__(self, states: list[bytes], must_restore: bool) -> None:
        self.first_states = list(states)
        self.states = list(states)
        """Each lane's packed state after the last of its batches that was settled."""
        self._to_restore = set(range(len(states)) if must_restore else ())
        self._going_on = [Lane(worker, b"") for worker in range(len(states))]

    @staticmethod
    def stored(stored: list[str]) -> "Lanes":
        return Lanes(list(map(unpack, stored)), must_restore=True)

    def next_pass(self) -> "Lanes":
        """The lanes of the next pass of persistent workers."""
        following = Lanes(self.states, must_restore=False)
        following._to_restore = set(self._to_restore)
        return following

    def rewind(self) -> None:
        """Have each lane go on from its last settled batch, whatever its worker has done since."""
        self._to_restore = set(range(len(self.states)))

    def enter(self, worker: int) -> Lane:
        """The lane for a worker's next request, with a state if the worker must restore one."""
        if worker not in self._to_restore:
            return self._going_on[worker]
        self._to_restore.remove(worker)
        return Lane(worker, self.states[worker] or LaneState({}).pack())

    def leave(self, worker: int, state: bytes) -> None:
        self.states[worker] = state or self.states[worker]

    def _unpacked(self) -> list[LaneState]:
        return list(map(LaneState.unpack, self.states))

    def is_partial(self) -> bool:
        """True if restoring the states is not enough, as when the dataset changes as it is read."""
        return any(state.is_partial or state.has_history for state in self._unpacked())

    def repeats_draws(self) -> bool:
        """Whether several workers draw the same numbers from a generator of the dataset's own."""
        starts = [start for state in self._unpacked() for start in state.held_starts]
        return len(set(starts)) < len(starts)

    def may_run_ahead(self, is_persistent: bool) -> bool:
        """Whether workers may make more batches ahead of time than torch's, unnoticed.

        Not if the dataset reads shared memory, since the extra batches would miss what the trainer
        writes there. And not if persistent workers change their dataset: when a pass is abandoned,
        the extra batches' random draws can be undone, but those changes cannot.
        """
        return all(
            state.has_history is not None
            and not state.reads_shared_memory
            and not (is_persistent and (state.has_history or state.is_partial))
            for state in self._unpacked()
        )


def to_store(states: list[bytes]) -> list[str]:
    return [pack(LaneState(*LaneState.unpack(state)[:2]).pack()) for state in states]
