"""The fingerprint of datasets from real libraries, within and between processes."""

import json
import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from PIL import Image

import fingerprint_datasets as examples
from potluck._fingerprint import fingerprint, sample_digest


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    examples.write_files(root)
    return root


@pytest.fixture(scope="module")
def built(root):
    return [examples.build(root, size, lr=0.1) for size in examples.VARIANTS]


def test_another_process_with_another_learning_rate_agrees(root, built):
    here = examples.describe(built[0])
    assert {name: opaque for name, (_, opaque) in here.items() if opaque} == {}
    command = [sys.executable, examples.__file__, str(root), "0.2"]
    there = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "random"})
    assert json.loads(there) == here


def test_different_pipelines_differ(built):
    first, second = map(examples.describe, built)
    assert [name for name in first if first[name] == second[name]] == []


def test_reading_samples_changes_nothing(built):
    before = examples.describe(built[0])
    for dataset in built[0].values():
        dataset[0]
    assert examples.describe(built[0]) == before


def test_relative_paths_inside_tables_depend_on_the_working_directory(tmp_path, monkeypatch):
    columns = {"path": ["data/0.jpg"]}
    tables = [examples.pd.DataFrame(columns), examples.datasets.Dataset.from_dict(columns)]
    prints = set()
    for name in "ab":
        (tmp_path / name / "data").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / name)
        prints.update(map(fingerprint, tables))
    assert len(prints) == 4


def test_an_environment_counts_by_its_settings_and_not_its_episode():
    first, second = (gymnasium.make("CartPole-v1") for _ in range(2))
    before = fingerprint(first)
    assert before.opaque is None
    assert before == fingerprint(second)
    second.unwrapped.gravity = 1.6
    assert before != fingerprint(second)


def test_a_tensor_is_left_as_it_was():
    tensor = torch.ones(2)
    state = torch.get_rng_state()
    fingerprint(tensor)
    assert tensor.untyped_storage().resizable()
    assert torch.equal(state, torch.get_rng_state())


def test_shared_tensors_are_opaque_unless_first_seen_private():
    shared, moved = torch.ones(2).share_memory_(), torch.ones(2)
    before = fingerprint(moved)
    assert "other processes can change" in fingerprint(shared).opaque
    assert fingerprint(shared).digest == before.digest
    assert fingerprint(moved.share_memory_()) == before


def test_samples_count_by_content():
    def samples():
        grid = torch.arange(6).reshape(2, 3)
        return [
            *(grid, grid.T, grid + 1, grid.float(), grid.bool(), grid.numpy(), grid[0, 0]),
            *(
                grid.to_sparse(),
                (grid + 1).to_sparse(),
                torch.empty(0),
                torch.nn.Parameter(grid / 2),
            ),
            *({"image": grid, "label": label} for label in (0, 1, "0", np.int64(0))),
            *(Image.new(mode, (2, 2), colour) for mode in "LP" for colour in (0, 1)),
        ]

    digests = list(map(sample_digest, samples()))
    assert digests == list(map(sample_digest, samples()))
    assert len(set(digests)) == len(digests)
    assert fingerprint(samples()).opaque is None


def test_an_undecoded_image_counts_as_a_sample_by_its_pixels(tmp_path):
    def digest(colour):
        Image.new("L", (2, 2), colour).save(tmp_path / "image.png")
        with Image.open(tmp_path / "image.png") as image:
            return sample_digest(image)

    assert digest(0) == digest(0) != digest(1)
