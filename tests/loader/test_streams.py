"""Iterable datasets: finite ones as in torch, and endless ones shared."""

import itertools
import os
import random
import signal

import pytest
from torch.utils import data

from harness import feeds
from potluck import DataLoader, errors


class Counter(data.IterableDataset):
    """Yields `(who, n)`: a number that stands for the process, and how far it has counted."""

    def __init__(self, stop=None):
        self.stop = stop

    def __iter__(self):
        return zip(itertools.repeat(os.getpid()), itertools.islice(itertools.count(), self.stop))


def counts(batches, count):
    return [n for batch in itertools.islice(batches, count) for n in batch[1].tolist()]


def endless(**options):
    return DataLoader(Counter(), 4, share="a", order="latest", **options)


def test_a_finite_stream_raises_when_its_worker_dies():
    batches = iter(DataLoader(Counter(10**9), num_workers=2))
    os.kill(int(next(batches)[0]), signal.SIGKILL)
    with pytest.raises(errors.Internal, match=r"signal 9.*cannot be redone"):
        list(batches)


def test_a_finite_stream_resumes():
    first, second = (DataLoader(Shuffled(), None, num_workers=2) for _ in range(2))
    batches = iter(first)
    list(itertools.islice(batches, 7))
    second.load_state_dict(first.state_dict())
    assert list(second) == list(batches)


def test_a_slow_trainer_skips_ahead_and_is_told_how_far():
    slow, fast = endless(num_workers=1, window="64KiB"), endless()
    slow_batches = iter(slow)
    seen = counts(slow_batches, 2)
    read_fast = counts(fast, 3000)
    assert read_fast == list(range(read_fast[0], read_fast[0] + 12000))

    seen += counts(slow_batches, 200)
    assert seen == sorted(set(seen))
    assert slow.stats().skipped == seen[-1] + 1 - len(seen) > 5000
    assert fast.stats().skipped == 0


def test_a_late_trainer_starts_at_the_oldest_block():
    early = endless(num_workers=1)
    assert counts(early, 50) == list(range(200))
    # A child stands for another process, which has read nothing yet.
    if not (child := os.fork()):
        os._exit(counts(endless(), 50) != list(range(200)))
    assert os.waitpid(child, 0)[1] == 0


def test_an_endless_stream_outlives_its_worker_and_hub():
    batches = iter(endless(num_workers=1))
    worker = int(next(batches)[0][0])
    os.kill(worker, signal.SIGKILL)
    os.kill(feeds()[0]["hub_pid"], signal.SIGKILL)
    assert any(int(batch[0][0]) != worker for batch in itertools.islice(batches, 1000))


def test_latest_refuses_a_stream_that_ends():
    with pytest.raises(ValueError, match="endless"):
        list(DataLoader(Counter(5), num_workers=1, share="a", order="latest"))


class Shuffled(data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(1000), 10))


def test_a_later_pass_of_persistent_workers_resumes():
    first, second = (
        DataLoader(Shuffled(), None, num_workers=2, persistent_workers=True) for _ in "ab"
    )
    list(first)
    batches = iter(first)
    list(itertools.islice(batches, 7))
    second.load_state_dict(first.state_dict())
    assert (list(second), list(second)) == (list(batches), list(first))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_may_make_its_state_in_iter(workers):
    class Late(data.IterableDataset):
        loaded = 0

        def __iter__(self):
            for position in range(self.loaded + 1, 7):
                self.position = position
                yield position
            self.loaded = 0

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.loaded = state["position"]

    first, second = (DataLoader(Late(), None, num_workers=workers) for _ in range(2))
    second.load_state_dict(first.state_dict())
    batches = iter(first)
    list(itertools.islice(batches, 3))
    second.load_state_dict(first.state_dict())
    assert list(second) == list(batches)
