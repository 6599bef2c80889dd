"""The fingerprint of datasets from real libraries, within and between processes."""

import copy
import json
import os
import subprocess
import sys

import fingerprint_datasets as examples
import gymnasium
import numpy as np
import pytest
import regex
import torch
from fingerprints import digest, script
from omegaconf import OmegaConf
from PIL import Image
from torchvision.transforms import Compose, v2

from potluck._fingerprint import fingerprint
from potluck._samples.compare import sample_digest

pytestmark = pytest.mark.slow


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


def test_tensors_count_as_rows_of_a_table():
    def last_rows():
        grid = torch.arange(4.0).reshape(2, 2)
        marked = grid.clone()
        marked.note = 1
        complex_grid = grid * 1j
        return [
            *(grid, grid.T, grid + 1, grid.double(), grid.bfloat16(), grid.to_sparse(), marked),
            *(grid.clone().numpy(), grid.to("meta"), complex_grid, complex_grid.conj()),
            *(complex_grid.conj().imag, (grid + 2).requires_grad_(), torch.zeros(20_000)),
        ]

    def digests():
        return [digest([*torch.ones(40), last]) for last in last_rows()]

    assert digests() == digests()
    assert len(set(digests())) == len(last_rows())
    rows = [torch.ones(2) for _ in range(40)]
    before = fingerprint(rows)
    rows[3].share_memory_()
    assert fingerprint(rows) == before
    assert fingerprint([*rows, torch.ones(2).share_memory_()]).opaque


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
    def saved(colour):
        Image.new("L", (2, 2), colour).save(tmp_path / "image.png")
        with Image.open(tmp_path / "image.png") as image:
            return sample_digest(image)

    assert saved(0) == saved(0) != saved(1)


class Configured:
    def __init__(self, config):
        self.config = config

    def __getitem__(self, index):
        return self.config.crop, self.config.flips[0].p


def test_an_omegaconf_node_counts_by_the_values_that_are_read():
    def run(audited=True, size=8, p=0.5, lr=0.1):
        data = {"crop": "${size}", "flips": [{"p": p}], "name": "${lr}", "later": "???"}
        config = OmegaConf.create({"lr": lr, "size": size, "data": data})
        return digest(Configured(config.data), audited=audited, read=lambda it: it[0])

    assert run() == run(lr=0.2)
    assert len({run(), run(size=9), run(p=1.0)}) == 3
    assert run(False) == run(False) != run(False, lr=0.2)


def test_omegaconf_counts_in_full_if_its_private_attributes_are_read():
    def run(lr):
        source = "dataset = lambda: str(config._content)"
        return digest(script(source, config=OmegaConf.create({"lr": lr})), audited=True)

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize(
    "read",
    [
        "OmegaConf.to_container(config)",
        "OmegaConf.to_yaml(config)",
        "OmegaConf.select(config, 'rl'[::-1])",
        "OmegaConf.merge(config, {})",
        "OmegaConf.merge({}, config)",
        "copy.copy(config)",
        "dict(config)",
        "str(config)",
        "config['rl'[::-1]]",
        "getattr(config, 'rl'[::-1])",
    ],
)
def test_omegaconf_counts_in_full_if_it_is_read_by_no_written_name(read):
    def run(lr):
        config = OmegaConf.create({"lr": lr})
        dataset = script(f"dataset = lambda: {read}", config=config, OmegaConf=OmegaConf, copy=copy)
        return digest(dataset, audited=True, read=lambda it: it())

    assert run(1) == run(1) != run(2)


class Scale:
    def __init__(self, config):
        self.config = config

    @torch.no_grad()
    def __call__(self, image):
        return image * self.config["scale"]


class Transformed(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __getitem__(self, index):
        return self.transform(index)

    def __len__(self):
        return 1


@pytest.mark.parametrize("compose", [Compose, v2.Compose])
def test_a_config_inside_torchs_containers_counts_by_what_is_read(compose):
    def run(scale=1, lr=1):
        dataset = Transformed(compose([Scale({"scale": scale, "lr": lr})]))
        return digest(
            torch.utils.data.Subset(dataset + dataset, [0]), audited=True, read=lambda it: it[0]
        )

    assert run() == run(lr=2) != run(scale=2)


def test_monai_counts_by_its_settings_and_not_its_draws(monai):
    data, transforms = monai.data, monai.transforms

    def pipeline(seed, size=2, prob=0.9):
        steps = [
            transforms.RandFlipd("image", prob, 0),
            transforms.RandSpatialCropd("image", (size, size)),
            transforms.RandRotate90d("image", prob),
            transforms.RandGaussianNoised("image", prob),
            transforms.RandScaleIntensityd("image", 0.1, prob),
        ]
        return transforms.Compose(steps).set_random_state(seed)

    for audited in (False, True):
        changes = [{"seed": 2}, {"seed": 1, "size": 3}, {"seed": 1, "prob": 0.5}]
        others = [digest(pipeline(**change), audited=audited) for change in changes]
        first = digest(pipeline(1), audited=audited)
        assert [other == first for other in others] == [True, False, False]
    used = pipeline(2)
    used({"image": torch.ones(1, 4, 4)})
    assert digest(used, audited=True) == first

    def drawn_once(seed):
        step = transforms.RandScaleIntensity(0.5, prob=1).set_random_state(seed)
        step.randomize()
        return lambda image: step(image, randomize=False)

    assert digest(drawn_once(1), audited=True) != digest(drawn_once(2), audited=True)

    def cached(axis):
        steps = transforms.Compose([transforms.EnsureType(), transforms.Flip(axis)])
        return data.CacheDataset([torch.ones(1, 2, 2)], steps, progress=False)

    same, again, other = cached(0), cached(0), cached(1)
    assert digest(same) == digest(again) != digest(other)


def test_torchs_default_dtype_counts():
    before = fingerprint(Configured(None))
    torch.set_default_dtype(torch.float64)
    try:
        assert fingerprint(Configured(None)) != before
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_regex_pattern_counts_by_its_text_flags_and_named_lists():
    def run(text=r"[^\s\p{L}\p{N}]+|\L<words>", flags=0, words=("a", "b", "c")):
        regex.purge()
        return digest(regex.compile(text, flags, words=words))

    assert run() == run(words=("c", "b", "a"))
    assert len({run(), run(r"\L<words>"), run(flags=regex.I), run(words=("a",))}) == 4


def test_a_regex_pattern_has_one_fingerprint_in_every_process():
    source = r"""if True:
        import regex
        from potluck._fingerprint import fingerprint
        pattern = regex.compile(r"'s|[\p{L}]+|[^\s\p{L}\p{N}]+|\L<w>", regex.I, w=list("abcdef"))
        print(fingerprint(pattern).digest.hex())
    """
    command = [sys.executable, "-c", source]
    environments = [os.environ | {"PYTHONHASHSEED": seed} for seed in "123"]
    assert len({subprocess.check_output(command, env=each) for each in environments}) == 1


ARROW_DATA = {
    "frame": "pandas.DataFrame({'text': pandas.array(['a'], 'string[pyarrow]')})",
    "Hugging Face": "datasets.Dataset.from_dict({'text': ['a']})",
}
BESIDE_ARROW = """
import functools, datasets, pandas, pyarrow
rows, others = {rows}, {others}
def size_of(cfg): return cfg["size"]
def helper(index, cfg): return rows["text"][index] * size_of(cfg), {read}
dataset = functools.partial(helper, cfg={{"size": 2, "rate": RATE}})
"""


def counts_an_unnamed_entry(rows, read, others="None"):
    source = BESIDE_ARROW.format(rows=rows, read=read, others=others)
    datasets = [script(source, RATE=it) for it in (1, 2)]
    first, second = (digest(it, audited=True, read=lambda it: str(it(0))) for it in datasets)
    assert (first != second) == (str(datasets[0](0)) != str(datasets[1](0)))
    return first != second


@pytest.mark.parametrize("rows", ARROW_DATA.values(), ids=ARROW_DATA)
def test_a_dict_counts_in_full_only_if_the_code_can_give_it_to_pyarrow(rows):
    assert not counts_an_unnamed_entry(rows, "0")
    assert counts_an_unnamed_entry(rows, "others[0](cfg)", "[pyarrow.scalar]")
    assert counts_an_unnamed_entry(rows, "datasets.Dataset.from_list([{'a': cfg}])[0]")


def test_a_dict_counts_in_full_if_it_may_go_into_data_that_lies_in_pyarrow():
    assert counts_an_unnamed_entry(ARROW_DATA["Hugging Face"], "rows.add_column('a', [cfg])[0]")
    records = "pandas.Series(pandas.arrays.ArrowExtensionArray(pyarrow.array([{'rate': 0}, None])))"
    assert counts_an_unnamed_entry(
        ARROW_DATA["frame"], "others.array.fillna([cfg] * 2)[1]", records
    )
