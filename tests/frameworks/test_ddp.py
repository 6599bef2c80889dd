"""Two jobs of two ranks each, under torchrun. The script is jobs/with_ddp.py."""

import tempfile

import pytest

from jobs.common import BROKEN, SAMPLES
from jobs.launch import output_of, python, reports, torchrun

pytestmark = pytest.mark.slow

orders = pytest.mark.parametrize("order", ["any", "fixed"])


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The ranks' reports of a job that starts at epoch 0, and of one that starts at epoch 7."""
    root = tmp_path_factory.mktemp("ddp")
    with tempfile.TemporaryDirectory(prefix="potluck-test-") as runtime:

        def start(epoch):
            (folder := root / str(epoch)).mkdir()
            return python(*torchrun(), "-m", "jobs.with_ddp", folder, epoch, POTLUCK_DIR=runtime)

        with start(0) as early, start(7) as late:
            output_of(early)
            output_of(late)
    return reports(root / "0", 2), reports(root / "7", 2)


def indices(samples):
    return sorted(index for index, _ in samples)


def test_jobs_at_different_epochs_share_their_work(jobs):
    early, late = ([report["shared"] for report in ranks] for ranks in jobs)
    assert indices(early[0]) != indices(late[0])
    assert indices(early[0] + early[1]) == list(range(SAMPLES))
    assert sorted(early[0] + early[1]) == sorted(late[0] + late[1])
    assert [report["hits"] for report in jobs[1]] == [SAMPLES // 2] * 2


@orders
def test_shards_are_equally_long_and_overlap_only_in_the_padding(jobs, order):
    for ranks in jobs:
        epochs = list(zip(*(report[f"{order} padded"] for report in ranks), strict=True))
        assert len(epochs) == 3
        for first, second in epochs:
            assert len(first) == len(second) == 23
            assert set(indices(first + second)) == set(range(45))


@orders
def test_skipping_substitutes_from_the_same_shard(jobs, order):
    for report in jobs[0] + jobs[1]:
        seen, shard, skipped = report[f"{order} skipping"]
        assert len(seen) == len(shard) == SAMPLES // 2
        assert set(indices(seen)) == set(shard) - set(BROKEN)
        # A substitute may be broken too, and then counts as well.
        assert skipped >= len(set(shard) & set(BROKEN))


@orders
def test_a_forgotten_set_epoch_gets_one_warning(jobs, order):
    for report in jobs[0] + jobs[1]:
        assert sum("set_epoch" in message for message in report[f"{order} forgotten"]) == 1
        assert not any("set_epoch" in message for message in report[f"{order} set"])
