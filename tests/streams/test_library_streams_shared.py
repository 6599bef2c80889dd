"""The streams of WebDataset and Hugging Face are shared, and each job gets torch's batches."""

import random

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset as wds
from datasets.distributed import split_dataset_by_node
from stream_tools import new_calls, read, shared, torchs

from forked import noted, together

pytestmark = pytest.mark.slow

SHARDS, ROWS = 8, 1600


class Augment:
    def __init__(self, folder):
        self.log = str(folder / "calls")

    def __call__(self, row):
        with open(self.log, "ab") as log:
            log.write(b".")
        return {"x": row.get("cls", row.get("x")), "noise": torch.rand(2), "flip": random.random()}


@pytest.fixture
def tars(tmp_path):
    with wds.ShardWriter(f"{tmp_path}/%d.tar", maxcount=ROWS // SHARDS, verbose=0) as shards:
        for row in range(ROWS):
            shards.write({"__key__": str(row), "cls": row})
    return f"{tmp_path}/{{0..{SHARDS - 1}}}.tar"


@pytest.fixture
def parquets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    for shard, rows in enumerate(np.array_split(np.arange(ROWS), SHARDS)):
        pq.write_table(pa.table({"x": rows}), tmp_path / f"{shard}.parquet", row_group_size=50)
    files, cache = f"{tmp_path}/*.parquet", str(tmp_path / "cache")
    return lambda: datasets.load_dataset(
        "parquet", data_files=files, split="train", streaming=True, cache_dir=cache
    )


def assert_two_jobs_share(folder, make, epochs=2, batch_sizes=(16, 10), ranks=1, **options):
    """Each job builds its own dataset, after seeding Python's generator in its own way."""

    def passes(loader_of, number):
        dataset = make(number % ranks)
        loader = loader_of(dataset, batch_sizes[number // ranks], **options)
        for epoch in range(epochs):
            getattr(dataset, "set_epoch", int)(epoch)
            yield read(loader)

    def job(number, meet):
        if ranks > 1:
            # A file that changes within the dataset's folder would keep the jobs from sharing.
            store = f"file://{folder}-store-{number // ranks}"
            torch.distributed.init_process_group("gloo", store, world_size=2, rank=number % 2)
        with noted() as told:
            meet()
            ours = [(batches, meet())[0] for batches in passes(shared, number)]
        calls = new_calls(folder) if number == 0 else 0
        meet()
        # torch's workers would sleep for 5 s at the end of each pass.
        datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
        return ours == list(passes(torchs, number)), calls, told

    are_torchs, calls, told = zip(*together(job, 2 * ranks), strict=True)
    assert all(are_torchs) and not any(told), (calls, told)
    assert calls[0] < epochs * (ROWS + ranks * 2 * 200)


PIPELINES = {
    "in order": lambda urls: wds.WebDataset(urls, shardshuffle=False),
    "shuffled": lambda urls: wds.WebDataset(urls, shardshuffle=4, seed=1).shuffle(50, seed=2),
    "by epoch": lambda urls: wds.WebDataset(urls, shardshuffle=4, seed=1, detshuffle=True).compose(
        wds.detshuffle(50, 20, seed=2)
    ),
}


@pytest.mark.parametrize(
    ("pipeline", "is_persistent"), [("in order", False), ("shuffled", False), ("by epoch", True)]
)
def test_webdataset(tmp_path, tars, pipeline, is_persistent):
    def make(rank):
        return PIPELINES[pipeline](tars).decode().map(Augment(tmp_path))

    assert_two_jobs_share(tmp_path, make, persistent_workers=is_persistent)


def test_webdataset_that_makes_its_batches_on_two_ranks(tmp_path, tars, monkeypatch):
    def make(rank):
        shards = wds.WebDataset(tars, shardshuffle=4, seed=1, nodesplitter=wds.split_by_node)
        return shards.decode().map(Augment(tmp_path)).to_tuple("x", "noise").batched(8)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert_two_jobs_share(tmp_path, make, epochs=1, batch_sizes=(None, None), ranks=2)


def resampled(urls, **options):
    shards = wds.ResampledShards(urls, nshards=4, **options)
    return wds.DataPipeline(shards, wds.tarfile_to_samples())


@pytest.mark.parametrize(
    ("advice", "before", "after"),
    [
        (
            "Use .shuffle(size, seed=...)",
            lambda urls: PIPELINES["in order"](urls).shuffle(50),
            lambda urls: PIPELINES["in order"](urls).shuffle(50, seed=0),
        ),
        (
            "ResampledShards(urls, seed=..., deterministic=True)",
            lambda urls: wds.WebDataset(urls, shardshuffle=False, resampled=True).with_epoch(800),
            lambda urls: resampled(urls, seed=0, deterministic=True),
        ),
        (
            'kw["seed"]',
            lambda urls: wds.WebDataset(urls, shardshuffle=4),
            lambda urls: wds.WebDataset(urls, shardshuffle=4, seed=0),
        ),
    ],
)
def test_webdataset_is_told_which_setting_makes_it_repeat(tars, advice, before, after):
    def sweep(make):
        def job(number, meet):
            with noted() as told, shared(make(tars)) as loader:
                batches = iter(loader)
                next(batches), meet(), list(batches), meet()
            return loader.stats().hits, "\n".join(told)

        hits, told = zip(*together(job), strict=True)
        return sum(hits), "\n".join(told)

    hits, told = sweep(before)
    assert hits == 0 and advice in told
    hits, told = sweep(after)
    assert hits > 1000 and not told.strip()


def test_other_sources_of_webdataset_that_do_not_repeat(tmp_path, tars):
    drawn = wds.DataPipeline(wds.SimpleShardList(tars), wds.shardlists.resampled(1))
    with pytest.warns(UserWarning, match="resampled has no seed. Begin a DataPipeline with"):
        assert len(read(shared(drawn))) == 2
    with pytest.warns(UserWarning, match="to only one reader. List the shards"):
        iter(shared(wds.WebDataset(f"{tmp_path}/", shardshuffle=False, mode="keep")))


@pytest.mark.parametrize("is_persistent", [False, True])
def test_hugging_face_with_a_shuffle_buffer(tmp_path, parquets, is_persistent):
    def make(rank):
        return parquets().shuffle(seed=1, buffer_size=50).map(Augment(tmp_path))

    assert_two_jobs_share(tmp_path, make, persistent_workers=is_persistent)


def test_hugging_face_on_two_ranks(tmp_path, parquets, monkeypatch):
    def make(rank):
        stream = split_dataset_by_node(parquets().shuffle(seed=1, buffer_size=50), rank, 2)
        return stream.map(Augment(tmp_path)).with_format("torch")

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert_two_jobs_share(tmp_path, make, epochs=1, ranks=2)


@pytest.mark.parametrize("has_buffer", [False, True])
def test_hugging_face_catches_up_and_resumes(tmp_path, parquets, has_buffer, monkeypatch):
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)

    def make():
        stream = parquets().shuffle(seed=1, buffer_size=50) if has_buffer else parquets()
        return stream.map(Augment(tmp_path))

    def resumed(state):
        loader = shared(make(), 10, share=None)
        loader.load_state_dict(state)
        return read(loader)

    expected, alone = read(torchs(make(), 10)), shared(make(), 10, share=None)
    read(alone, 111)
    # In datasets 3.0, loading a second stream changes the options of the first.
    stream = make()
    leader, follower = shared(stream), shared(stream, 10)
    read(leader, 80)
    following = iter(follower)
    followed, state = read(following, 111), follower.state_dict()
    leader.close(), new_calls(tmp_path)
    assert followed + read(following) == expected and follower.stats().hits > 900
    assert new_calls(tmp_path) <= (ROWS if has_buffer else 700)
    rest = resumed(state)
    assert rest == resumed(alone.state_dict())
    # With a shuffle buffer, Hugging Face's own state loses some rows and repeats others.
    indices = [x for batch in followed + rest for x in batch["x"][-1]]
    assert ROWS - 100 * has_buffer <= len(set(indices)) <= len(indices) <= ROWS
