"""What `record=` and `replay=` do as a loader's passes go by."""

import operator
import weakref
from typing import Any

from potluck._loader import record_header
from potluck._loader.plan import Plan
from potluck._loader.sources import source_of
from potluck._loader.sources.base import Delivery, Epochs, Pass
from potluck._loader.sources.replay import ReplayPass
from potluck._record import format
from potluck._samples.codec import ANY_OBJECT
from potluck._support.messages import Origin
from potluck._workers.failure import Failure
from potluck.errors import InvalidArgument, PotluckError


def _integer(key: Any) -> int:
    try:
        index = operator.index(key)
    except TypeError:
        index = None
    if index is None or not -(2**63) <= index < 2**63:
        raise InvalidArgument(f"record needs keys that are 64-bit integers, not {key!r:.80}")
    return index


class Recorder:
    def __init__(self, plan: Plan) -> None:
        assert plan.record
        if plan.record.exists():
            raise format.already_exists(plan.record)
        if not plan.record.parent.is_dir():
            raise InvalidArgument(f"record={str(plan.record)!r} is not in a folder that exists")
        # Any other sampler may draw random numbers, so its keys are checked as they come.
        if isinstance(listed := plan.keys.sampler or plan.keys.source, list | tuple):
            for entry in listed:
                for key in entry if plan.keys.sampler is None else [entry]:
                    _integer(key)
        # The file is made only by the first pass, because frameworks rebuild a loader before it.
        self._path, self._header = plan.record, record_header.describe(plan)
        self._writer: format.Writer | None = None
        self._ordinals: weakref.WeakKeyDictionary[Pass, int] = weakref.WeakKeyDictionary()
        self._begun = 0
        self._undigested: set[int] = set()

    def began(self, current: Pass, is_shared: bool) -> None:
        if current not in self._ordinals:
            self._ordinals[current] = self._begun
            self._undigested.add(self._begun)
            self._begun += 1
            seeds = {"seed": current.seed, "worker_seed": current.worker_seed}
            shape = {"was_shared": is_shared, "layers": current.plan.layers}
            self._note(current, begin={"number": current.number, **shape, **seeds})

    def delivered(self, current: Pass, delivery: Delivery, is_local: bool) -> None:
        """`is_local` says that the keys have not been through Rust, which pickles some."""
        origins = [
            Origin([_integer(k if is_local else ANY_OBJECT.load_key(k)) for k in keys], seeds, rows)
            for keys, seeds, rows in delivery.origins
        ]
        if index_map := current.plan.index_map:
            origins = [it._replace(keys=[k % index_map.length for k in it.keys]) for it in origins]
        if (ordinal := self._ordinals[current]) in self._undigested:
            self._undigested.remove(ordinal)
            self._note(current, first_batch=record_header.digest(delivery.batch))
        self._file().batch(ordinal, delivery.ticket.number, origins)

    def lost(self, current: Pass, error: Exception) -> None:
        failure = Failure.of(error, "in the recorded job, this batch")
        self._note(current, lost={"report": failure.summary, "lineage": failure.lineage})

    def ended(self, current: Pass) -> None:
        self._note(current, end=True)

    def _note(self, current: Pass, **note: object) -> None:
        self._file().note(self._ordinals[current], note)

    def _file(self) -> format.Writer:
        self._writer = self._writer or format.Writer(self._path, self._header)
        return self._writer


class Replayer:
    def __init__(self, plan: Plan) -> None:
        assert plan.replay
        header, self._passes = format.read(plan.replay)
        self._has_digests = record_header.check(header, plan)
        self._played = 0

    def rewind(self) -> None:
        self._played = 0

    def begin(self, plan: Plan, epochs: Epochs) -> ReplayPass:
        """The next recorded pass that is not before the loader's epoch."""
        for ordinal in range(self._played, len(self._passes)):
            if (recorded := self._passes[ordinal]).number >= epochs.number:
                self._played, epochs.number = ordinal + 1, recorded.number
                if not epochs.resumed:
                    # The trainer's generators move on as in the recorded job, so dropout repeats.
                    source_of(plan)(plan, epochs).read_ahead(1)
                return ReplayPass(plan, epochs, recorded)
        raise PotluckError(f"the record {plan.replay} ends before pass {epochs.number}")

    def delivered(self, current: Pass, delivery: Delivery) -> None:
        """The first batch of a pass shows what no fingerprint can, such as changed files."""
        assert isinstance(current, ReplayPass)
        is_first = self._has_digests and current.progress()[0] == 0
        if is_first and current.recorded.first_batch != record_header.digest(delivery.batch):
            raise record_header.refusal(
                current.plan,
                f"the first batch of pass {current.number} comes out differently. Files may have "
                "changed, or the dataset draws from a generator that Potluck cannot seed",
            )
