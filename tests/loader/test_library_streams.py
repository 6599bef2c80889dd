"""The streams of Hugging Face and WebDataset read as they do under torch, and resume."""

import io
import itertools
import json
import tarfile

import datasets
import pytest
import webdataset
from torch.utils import data

from potluck import DataLoader

pytestmark = pytest.mark.slow


def test_hugging_face_streams(tmp_path):
    for shard in range(4):
        lines = [json.dumps({"x": shard * 10 + row}) for row in range(7 + shard)]
        (tmp_path / f"{shard}.jsonl").write_text("\n".join(lines))
    files = sorted(map(str, tmp_path.glob("*.jsonl")))
    stream = datasets.IterableDataset.from_generator(json_lines, gen_kwargs={"files": files})
    stream = stream.shuffle(seed=1, buffer_size=4)
    ours, theirs = (cls(stream, 3, num_workers=2) for cls in (DataLoader, data.DataLoader))
    for epoch in range(2):
        ours.set_epoch(epoch)
        batches = [batch["x"].tolist() for batch in ours]
        assert batches == [batch["x"].tolist() for batch in theirs]
        assert len(set(itertools.chain(*batches))) == 34


def json_lines(files):
    for file in files:
        with open(file) as lines:
            yield from map(json.loads, lines)


def test_webdataset(tmp_path):
    for shard in range(3):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for row in range(5):
                member = tarfile.TarInfo(f"{shard}-{row}.cls")
                member.size = 1
                archive.addfile(member, io.BytesIO(str(row).encode()))
    stream = webdataset.WebDataset(f"{tmp_path}/{{0..2}}.tar", shardshuffle=False)
    stream = stream.decode().to_tuple("__key__", "cls")
    ours, theirs = (
        [(keys, labels.tolist()) for keys, labels in cls(stream, 2, num_workers=2)]
        for cls in (DataLoader, data.DataLoader)
    )
    assert ours == theirs
    assert sum(len(keys) for keys, _ in ours) == 15


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
@pytest.mark.parametrize("stop", [3, 7, None])
def test_a_loaded_state_shortens_only_one_pass_of_a_hugging_face_stream(options, stop):
    def make():
        stream = datasets.Dataset.from_dict({"x": range(24)}).to_iterable_dataset(num_shards=2)
        return DataLoader(stream, 3, **options)

    def rows(batches):
        return [x for batch in batches for x in batch["x"].tolist()]

    first, second, whole = make(), make(), rows(make())
    seen = rows(itertools.islice(first, stop))
    second.load_state_dict(first.state_dict())
    passes = 2 + (stop is not None)
    assert seen + [x for _ in range(passes) for x in rows(second)] == whole * 3
