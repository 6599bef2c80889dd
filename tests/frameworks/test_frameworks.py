"""The real frameworks, in one and two processes. The scripts are in jobs/."""

import pytest

from jobs.common import BATCH, SAMPLES
from jobs.launch import run_in_company

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("world_size", [1, 2])]


def indices(samples):
    return [index for index, _ in samples]


def assert_exact(shards):
    assert sorted(index for shard in shards for index in indices(shard)) == list(range(SAMPLES))
    assert len({len(shard) for shard in shards}) == 1


def assert_shared(reports, name, offered):
    assert {tuple(pair) for report in reports for pair in report[name][0]} <= offered


def assert_resumes(reports, name, epoch=0):
    """Every epoch is exact, and so is the one that was stored after two batches and resumed."""
    whole = [report[name] for report in reports]
    resumed = [report[f"{name} resumed"] for report in reports]
    joined = [
        [*run[:epoch], run[epoch][: 2 * BATCH] + rest[0], *rest[1:]]
        for run, rest in zip(whole, resumed, strict=True)
    ]
    for runs in (whole, joined):
        assert len(runs[0]) == epoch + 2
        for shards in zip(*runs, strict=True):
            assert_exact(shards)
        if name != "stream":
            assert indices(runs[0][-1]) != indices(runs[0][-2])
    if name.endswith("fixed"):
        assert joined == whole


def test_lightning_trainer_and_fabric(tmp_path, world_size):
    reports, offered = run_in_company("with_lightning", tmp_path, world_size, ("job", "fabric"))
    assert_shared(reports, "any", offered)
    assert_shared(reports, "fabric any", offered)
    for order in ("any", "fixed"):
        assert_resumes(reports, order)
        assert_resumes(reports, f"fabric {order}", epoch=1)
    # The Trainer has read a batch of the stream that it has not trained on.
    whole = list(range(SAMPLES))
    assert reports[0]["stream"] == [[whole, whole], [whole[2 * BATCH :], whole]]
    # An epoch that limit_train_batches ended is not taken up again.
    assert [len(epoch) for epoch in reports[0]["limited"]] == [8 * BATCH // world_size]
    assert sorted(i for report in reports for i in report["predicted"]) == list(range(SAMPLES))
    assert reports[0]["lone state"]["rank"] == 0


def test_accelerate(tmp_path, world_size):
    reports, offered = run_in_company("with_accelerate", tmp_path, world_size)
    assert_shared(reports, "any", offered)
    steps, is_sharded = SAMPLES // BATCH // world_size, world_size > 1
    for name in ("any", "fixed", "unseeded", "weighted", "stream"):
        assert_resumes(reports, name)
        assert reports[0][f"{name} syncs"] == [*range(5, steps, 5), steps]
    assert_resumes(reports, "any, then unshared")
    for report in reports:
        assert report["as stock"] == [True] * 4
        assert report["device"] == "meta"
        assert report["total batch size"] == BATCH * world_size
        assert report["metrics"] == report["split metrics"] == list(range(45))
        for kind in ("shuffled", "shared", "object"):
            assert sorted(report[f"{kind} metrics"]) == list(range(45))
        assert sum("every process" in w for w in report["main alone warnings"]) == is_sharded
        assert report["main alone"] == (steps if is_sharded else steps - 1)
        assert all("about to replace" in message for message in report["replacements"])
        assert "no unfinished pass" in report["skip"]
        assert ("dispatch_batches=False" in report["dispatch"]) == is_sharded
        assert report["stock skipped"] == 2


def test_hugging_face_trainer(tmp_path, world_size):
    reports, offered = run_in_company("with_transformers", tmp_path, world_size)
    assert_shared(reports, "any", offered)
    assert_resumes(reports, "any")
    assert_resumes(reports, "fixed")
    assert all(report["adapted"] == report["unadapted"] for report in reports)
    assert all("potluck.transformers.Trainer" in report["stock"] for report in reports)
    assert all("Set ignore_data_skip=True" in report["foreign"] for report in reports)
    assert_exact([report["begun again"][0] for report in reports])
