"""A job that loses its supplier goes on in its own workers, and still gets torch's batches."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import pytest
from stream_tools import (
    START,
    WORKERS,
    Stateful,
    Stream,
    iterate,
    listed,
    new_calls,
    read,
    shared,
    torchs,
)

from harness import hubs, stretched, wait_until
from potluck import errors

pytestmark = pytest.mark.lengthy

LENGTH = 2400


def follow(dataset, batches=100, **options):
    """A leader, and a follower that has taken most of the leader's first batches. Each comes with
    its iterator and what it has read, and the leader with its workers too."""
    leader, follower = shared(dataset, **options), shared(dataset, 10, **options)
    leading, led, workers = iterate(leader)
    led += read(leading, batches - 1)
    following = iter(follower)
    followed = read(following, batches * 14 // 10)
    assert follower.stats().hits >= batches * 14 - WORKERS * (START + 10)
    return (leader, leading, led, workers), (follower, following, followed)


@pytest.mark.parametrize("kind", [Stream, Stateful])
@pytest.mark.parametrize("fate", ["left", "killed", "stopped"])
def test_the_supplier_is_lost(tmp_path, kind, fate):
    dataset = kind(tmp_path, LENGTH)
    expected = read(torchs(dataset, 10))
    (leader, leading, led, workers), (_, following, followed) = follow(dataset)
    if fate == "left":
        leader.close()
    for worker in workers if fate != "left" else ():
        worker.send_signal(signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
    new_calls(tmp_path)
    assert followed + read(following) == expected
    # Reading past makes each sample once, as torch would have. A state spares most of that.
    assert new_calls(tmp_path) <= (LENGTH - 1200 if kind is Stateful else LENGTH - WORKERS * START)
    if fate == "stopped":
        for worker in workers:
            worker.resume()
        assert led + read(leading) == read(torchs(dataset))


def test_a_supplier_runs_ahead_of_its_own_loop(tmp_path):
    dataset = Stream(tmp_path, LENGTH)
    expected = read(torchs(dataset, 10)), read(torchs(dataset))
    new_calls(tmp_path)
    (_, leading, led, _), (_, following, followed) = follow(dataset, 20)
    assert (followed + read(following), led + read(leading)) == expected
    assert new_calls(tmp_path) <= LENGTH + WORKERS * (START + 10)


@pytest.mark.parametrize("options", [{"window": "4MiB"}, {"persistent_workers": True}], ids=str)
def test_a_supplier_that_cannot_run_ahead_is_overtaken(tmp_path, options):
    dataset = Stream(tmp_path, LENGTH, width=256)
    (_, leading, led, _), (_, following, followed) = follow(dataset, 20, **options)
    assert followed + read(following) == read(torchs(dataset, 10))
    assert led + read(leading) == read(torchs(dataset))


def test_a_job_that_has_fallen_out_of_the_window(tmp_path):
    dataset = Stateful(tmp_path, LENGTH, width=1024)
    (_, leading, _, _), (follower, following, followed) = follow(dataset, 20, window="4MiB")
    read(leading)
    assert followed + read(following) == read(torchs(dataset, 10))
    assert follower.stats().misses > 1000


class Sluggish(Stream):
    """Its samples take long in the workers that a file names."""

    def sample(self, index):
        if Path(self.folder, str(os.getpid())).exists():
            time.sleep(0.05)
        return super().sample(index)


def test_a_slow_supplier_is_overtaken(tmp_path):
    dataset = Sluggish(tmp_path, 1200)
    (_, _, _, workers), (follower, following, followed) = follow(dataset, 20)
    for worker in workers:
        (tmp_path / str(worker.pid)).touch()
    assert followed + read(following) == read(torchs(dataset, 10))
    assert follower.stats().hits < 700


class Slowing:
    """Each sample takes as many seconds as a symbolic link says, once there is that link."""

    def sample(self, index):
        with contextlib.suppress(FileNotFoundError):
            time.sleep(float(os.readlink(Path(self.folder, "pause"))))
        return super().sample(index)


class SlowingStream(Slowing, Stream):
    pass


class SlowingStateful(Slowing, Stateful):
    pass


@pytest.mark.parametrize(("kind", "rows"), [(SlowingStream, 350), (SlowingStateful, START)])
def test_catching_up_is_not_a_timeout(tmp_path, kind, rows):
    """Catching up reads at least `rows` in each lane, which takes longer than the timeout."""
    dataset, timeout = kind(tmp_path, 900), stretched(2)
    expected = read(torchs(dataset, 10))
    (leader, *_), (_, following, followed) = follow(dataset, 50, timeout=timeout)
    leader.close()
    (tmp_path / "pause").symlink_to(str(1.25 * timeout / rows))
    assert followed + read(following) == expected


@pytest.mark.parametrize("kind", [SlowingStream, SlowingStateful])
def test_a_stream_that_hangs_in_catching_up_is_a_timeout(tmp_path, kind):
    (leader, *_), (_, following, _) = follow(kind(tmp_path), 50, timeout=stretched(2))
    leader.close()
    (tmp_path / "pause").symlink_to("3600")
    with pytest.raises(errors.Unavailable, match="timed out after"):
        read(following)


def test_a_stream_that_hangs_is_still_a_timeout(tmp_path):
    dataset = SlowingStream(tmp_path)
    (tmp_path / "pause").symlink_to("3600")
    with pytest.raises(errors.Unavailable, match="timed out after 1"):
        read(shared(dataset, timeout=1))


@pytest.mark.parametrize("options", [{}, {"collate_fn": listed}], ids=["rows", "collated"])
@pytest.mark.parametrize("kind", [Stream, Stateful])
def test_the_hub_is_killed(tmp_path, kind, options):
    dataset = kind(tmp_path, LENGTH)
    (_, leading, led, _), (_, following, followed) = follow(dataset, 20, **options)
    for _ in range(3):
        # The leader's workers have then made batches that it has not asked for.
        followed += read(following, 40)
        os.kill(wait_until(hubs)[0], signal.SIGKILL)
        led += read(leading, 10)
    assert followed + read(following) == read(torchs(dataset, 10, **options))
    assert led + read(leading) == read(torchs(dataset, **options))


class Buffered(Stateful):
    """Its state leaves out the samples that wait in its buffer."""

    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) > 20:
                yield buffer.pop(random.randrange(20))
        yield from buffer


class Broken(Stateful):
    def load_state_dict(self, state):
        self.resumes_at = 5
        raise NotImplementedError


@pytest.mark.parametrize("kind", [Buffered, Broken])
def test_a_state_that_does_not_lead_to_the_same_place_is_not_used(tmp_path, kind):
    dataset = kind(tmp_path, LENGTH)
    (leader, *_), (_, following, followed) = follow(dataset)
    leader.close()
    assert followed + read(following) == read(torchs(dataset, 10))


class Connected(Stream):
    """An iteration loses its connection once a file has changed. It may raise, or skip rows."""

    def __init__(self, folder, raises):
        super().__init__(folder, LENGTH)
        self.raises, self.shards, self.epoch = raises, list(range(LENGTH // 200)), 0

    def __iter__(self):
        server = Path(self.folder, "server")
        connection, self.epoch = server.read_text(), self.epoch + 1
        random.Random(self.epoch).shuffle(self.shards)
        for row in self.indices():
            if server.read_text() == connection:
                yield self.sample(200 * self.shards[row // 200] + row % 200)
            elif self.raises:
                raise ConnectionResetError


@pytest.mark.parametrize("raises", [True, False])
def test_a_connection_that_was_closed_while_the_job_took_rows(tmp_path, raises):
    (tmp_path / "server").write_text("first")
    dataset = Connected(tmp_path, raises)
    (leader, *_), (_, following, followed) = follow(dataset)
    leader.close()
    (tmp_path / "server").write_text("second")
    assert followed + read(following) == read(torchs(dataset, 10))


class Stored(Stateful):
    """A file holds a number that goes into one sample. If it is negative, the stream ends there."""

    def __iter__(self):
        for index, *rest in super().__iter__():
            extra = int(Path(self.folder, "extra").read_text()) if index == 700 else 0
            if extra < 0:
                return
            yield index + extra, *rest


class StoredWithoutState(Stored):
    state_dict = None


@pytest.mark.parametrize(("extra", "text"), [(1, "they differ"), (-1, "now ends after 350")])
def test_a_stream_that_has_changed_raises(tmp_path, extra, text):
    (tmp_path / "extra").write_text("0")
    dataset = StoredWithoutState(tmp_path, LENGTH)
    expected = read(torchs(dataset, 10))
    (leader, *_), (_, following, followed) = follow(dataset)
    leader.close()
    (tmp_path / "extra").write_text(str(extra))
    with pytest.raises(errors.InvalidArgument, match=f"the stream has changed .* {text}"):
        followed.extend(read([batch])[0] for batch in following)
    assert followed == expected[: len(followed)]


def test_a_later_pass_takes_no_rows_of_a_file_that_has_changed(tmp_path, caplog):
    (tmp_path / "extra").write_text("0")
    dataset = Stored(tmp_path)
    with shared(dataset) as earlier, shared(dataset) as under_way:
        before = read(earlier)
        batches, first, _ = iterate(under_way)
        first += read(batches, 50)
        (tmp_path / "extra").write_text("10")
        with shared(dataset) as later, shared(dataset) as latest:
            assert read(later) == read(latest) == read(torchs(dataset)) != before
            assert latest.stats().hits > 1000
        assert first == before[:51]
    assert "extra' has changed since the feed read it; this pass shares only" in caplog.text


class Faulty(Stream):
    def sample(self, index):
        if index == 501:
            raise LookupError("no such sample")
        return super().sample(index)


@pytest.mark.filterwarnings("ignore::potluck.errors.NotSharingWarning")
def test_each_job_meets_an_exception_where_torch_does(tmp_path):
    def outcomes(loader):
        batches, seen = iter(loader), []
        while not seen or seen[-1]:
            try:
                seen.append(read(batches, 1))
            except LookupError:
                seen.append("error")
        return seen

    dataset = Faulty(tmp_path)
    with shared(dataset) as leader, shared(dataset, 10) as follower:
        assert outcomes(leader) == outcomes(torchs(dataset))
        assert outcomes(follower) == outcomes(torchs(dataset, 10))
        assert follower.stats().hits > 600
