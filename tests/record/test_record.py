"""`record=` and `replay=`."""

import json
import multiprocessing
import random
import shutil
from pathlib import Path

import pytest
from torch.utils import data

from potluck import DataLoader
from potluck.errors import InvalidArgument, PotluckError
from samples import Samples, assert_exact, one_pass, rows_of, stack

FIXTURES = Path(__file__).parents[1] / "fixtures"


class InBatches(Samples):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def stack_shuffled(samples):
    return stack(random.sample(samples, len(samples)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.record"


def test_a_job_that_shared_is_replayed_alone_at_any_worker_count(start, path):
    other, job = start({"delay": 0.0005}), start({"delay": 0.0005}, record=str(path))
    job.read(5)
    other.finish()
    other.finish_in_background(3)
    passes = job.finish(3)
    assert job.stats().hits > 0
    assert path.stat().st_size < 16 * 600 + 4096
    other.answer()
    other.quit()
    job.quit()
    for workers in (0, 3):
        replay = start({"delay": 0.0005}, replay=str(path), num_workers=workers)
        assert replay.finish(3) == passes
        assert replay.stats().hits == 0


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", [Samples, InBatches])
@pytest.mark.parametrize(
    "options",
    [{"share": "a", "num_workers": 2}, {"share": "a"}, {"num_workers": 2}, {}],
    ids=str,
)
def test_substitutes_and_collation_are_replayed(path, kind, options):
    def make(**more):
        dataset = kind(60, traps={5: "raise", 17: "raise"})
        return DataLoader(dataset, 8, True, collate_fn=stack_shuffled, on_error="skip", **more)

    with make(record=path, **options) as loader:
        passes = [one_pass(loader) for _ in range(2)]
        assert loader.stats().skipped >= 4
    for workers in (0, 1):
        with make(replay=path, num_workers=workers) as loader:
            assert [one_pass(loader) for _ in range(2)] == passes
            with pytest.raises(PotluckError, match="ends before pass 2"):
                one_pass(loader)


def test_blocks_that_another_job_fetched_together_are_replayed(path):
    def make(batch_size, **options):
        return DataLoader(InBatches(), batch_size, True, num_workers=1, **options)

    def neighbour(pipe):
        with make(13, share="a") as loader:
            pipe.send(one_pass(loader))
            pipe.recv()

    near, far = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=neighbour, args=(far,))
    process.start()
    near.recv()
    with make(8, share="a", record=path) as loader:
        rows = one_pass(loader)
        assert loader.stats().hits > 100
    near.send(None)
    process.join()
    assert one_pass(make(8, replay=path)) == rows


def outcomes(loader):
    batches, found = iter(loader), []
    while True:
        try:
            found.append(rows_of(next(batches)))
        except LookupError:
            found.append("lost")
        except StopIteration:
            return found


def test_a_lost_batch_is_lost_again(path):
    def make(**options):
        return DataLoader(Samples(60, traps={17: "raise"}), 8, True, num_workers=1, **options)

    recorded = outcomes(make(record=path, share="a"))
    assert recorded.count("lost") == 1
    assert outcomes(make(replay=path)) == recorded


def test_the_record_of_a_killed_job_replays_as_far_as_it_goes(start, path):
    job = start(record=str(path))
    job.read(30)
    passes = job.passes()
    job.kill()
    replay = start(replay=str(path))
    replay.read(30)
    assert replay.passes() == passes
    with pytest.raises(Exception, match="ends after 5 batches of pass 1"):
        replay.read()


def test_a_record_that_is_cut_or_damaged_never_gives_a_wrong_batch(path, tmp_path):
    expected = one_pass(DataLoader(Samples(40), 8, True, record=path))
    whole, rng, lengths = path.read_bytes(), random.Random(0), set()
    first_frame = whole.index(b"\n", len("potluck record\n")) + 1
    for place in rng.sample(range(first_frame, len(whole) - 30), 12):
        flipped = whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :]
        for broken in (whole[:place], flipped):
            (tmp_path / "broken").write_bytes(broken)
            rows = []
            with pytest.raises(PotluckError, match=r"the record .* ends"):
                for batch in DataLoader(Samples(40), 8, True, replay=tmp_path / "broken"):
                    rows += rows_of(batch)
            assert rows == expected[: len(rows)]
            lengths.add(len(rows))
    assert len(lengths) > 2


def test_a_replay_resumes(path):
    loader = DataLoader(Samples(40), 8, True, record=path)
    passes = [one_pass(loader) for _ in range(2)]
    first, second = (DataLoader(Samples(40), 8, True, replay=path) for _ in range(2))
    first.set_epoch(1)
    begun = rows_of(next(iter(first)))
    second.load_state_dict(first.state_dict())
    assert begun + one_pass(second) == passes[1]


def test_what_cannot_be_replayed_is_refused_with_the_cause(path, tmp_path):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(4))

    def refused(why, *arguments, **options):
        with pytest.raises(InvalidArgument, match=why):
            DataLoader(*arguments, **options)

    refused("map-style", Stream(), record=path)
    refused("integers, not 'a'", {"a": 1}, sampler=["a"], record=path)
    refused("not in a folder", Samples(), record=tmp_path / "missing" / "file")
    refused("cannot be read", Samples(), replay=path)
    one_pass(DataLoader(Samples(), 8, record=path))
    refused("exists already", Samples(), 8, record=path)
    refused("length was 200, and is now 201", Samples(201), 8, replay=path)
    refused("batch_size was 8", Samples(), 9, replay=path)
    refused(r"dataset\.width", Samples(width=3), 8, replay=path)
    refused("collate_fn", Samples(), 8, collate_fn=stack, replay=path)
    path.write_bytes(path.read_bytes().replace(b'"format": 1', b'"format": 9'))
    refused("format 9", Samples(), 8, replay=path)
    path.write_text("something else")
    refused("not a record", Samples(), 8, replay=path)


def test_changed_files_show_in_the_first_batch(path, tmp_path):
    class FromFile(Samples):
        def __getitem__(self, index):
            return int((tmp_path / "value").read_text())

    (tmp_path / "value").write_text("1")
    list(DataLoader(FromFile(8), 4, record=path))
    (tmp_path / "value").write_text("2")
    with pytest.raises(InvalidArgument, match="comes out differently"):
        list(DataLoader(FromFile(8), 4, replay=path))


@pytest.mark.filterwarnings("ignore:.*recorded by another version")
@pytest.mark.parametrize(("name", "kind"), [("rows", Samples), ("blocks", InBatches)])
def test_stored_records_still_open(path, name, kind):
    shutil.copy(FIXTURES / f"record-1-{name}.record", path)
    expected = json.loads((FIXTURES / f"record-1-{name}.json").read_text())
    loader = DataLoader(kind(20), 8, True, collate_fn=stack_shuffled, replay=path)
    passes = [list(map(list, one_pass(loader))) for _ in range(2)]
    assert passes == expected
    assert_exact(passes, 20)
