"""Unedited datasets get the native code from the loader, and give torch's batches."""

import io
import json
import os
import random
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import timm.data
import torch
from pictures import encoded, picture
from PIL import Image, ImageFilter
from torchvision import datasets, transforms

import harness
import potluck
from potluck import vision
from potluck._images import deferred

pytestmark = pytest.mark.slow

TENSOR = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.2, 0.3, 0.4])]
RECIPE = transforms.Compose(
    [
        transforms.RandomResizedCrop(32),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
        lambda image: image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2))),
        *TENSOR,
    ]
)


def prepared(image):
    """The sample, and whether its file was left undecoded."""
    return bool(deferred.native_pixels(image)), RECIPE(image)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos/a").mkdir(parents=True)
    for number in range(12):
        data = encoded(picture(number, 90 + number, 70), subsampling=number % 3)
        (tmp_path / f"photos/a/{number}.jpg").write_bytes(data)
    return tmp_path / "photos"


class Own:
    def __init__(self, photos):
        self.paths = sorted(photos.glob("*/*"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return prepared(image.convert("RGB")), index


class Member(tarfile.ExFileObject):
    def fileno(self):
        """Pillow 13.1.0 fails on the `AttributeError` that `tarfile` raises here."""
        raise io.UnsupportedOperation


class FromTar(torch.utils.data.IterableDataset):
    def __init__(self, photos):
        self.path = photos.with_suffix(".tar")
        with tarfile.open(self.path, "w") as tar:
            tar.add(photos)

    def __iter__(self):
        with tarfile.open(self.path) as tar:
            for number, member in enumerate(filter(tarfile.TarInfo.isfile, tar)):
                file = Member(tar, member)
                image = Image.open(io.BytesIO(file.read()) if number % 2 else file)
                yield prepared(image.convert("RGB")), number


def hugging_face(photos):
    import datasets

    def transform(rows):
        return {"image": [prepared(image.convert("RGB")) for image in rows["image"]]}

    table = datasets.Dataset.from_dict({"image": list(map(str, Own(photos).paths))})
    return table.cast_column("image", datasets.Image()).with_transform(transform)


DATASETS = {
    "ImageFolder": lambda photos: datasets.ImageFolder(photos, prepared),
    "own": Own,
    "timm": lambda photos: timm.data.ImageDataset(str(photos), transform=prepared),
    "Hugging Face": hugging_face,
    "tar": FromTar,
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", DATASETS)
def test_a_dataset_is_native_and_gives_torchs_bits(photos, name, workers):
    def read(make):
        random.seed(0)
        torch.manual_seed(0)
        loader = make(dataset, 4, num_workers=workers)
        batches = [batch["image" if name == "Hugging Face" else 0] for batch in loader]
        return [torch.cat(column) for column in zip(*batches, strict=True)]

    dataset = DATASETS[name](photos)
    are_native, images = read(potluck.DataLoader)
    are_native_afterwards, expected = read(torch.utils.data.DataLoader)
    assert are_native.all() and not are_native_afterwards.any()
    assert torch.equal(images, expected)


def test_the_training_loop_has_plain_pillow(photos):
    for _ in potluck.DataLoader(Own(photos), 4):
        assert not deferred.native_pixels(Image.open(photos / "a/0.jpg").convert("RGB"))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "share": "s"}])
def test_a_sample_may_be_an_image(photos, options):
    dataset = datasets.ImageFolder(photos, transforms.Resize(20))
    batches = potluck.DataLoader(dataset, 4, collate_fn=list, **options)
    assert [sample for batch in batches for sample in batch] == list(dataset)


def thumbnail(path):
    image = Image.open(path).convert("RGB").resize((8, 8))
    return Image.blend(image, Image.new("RGB", (8, 8), "tan"), 0.5)


def test_a_cached_function_is_the_same_inside_a_loader_and_outside(photos):
    dataset = datasets.ImageFolder(photos, TENSOR[0], loader=potluck.cache(thumbnail))
    expected = torch.stack([image for image, _ in dataset])
    [before] = entries_of_each_function()
    for workers in (0, 1):
        [(images, _)] = potluck.DataLoader(dataset, 12, num_workers=workers)
        assert torch.equal(images, expected)
    assert entries_of_each_function() == [before]


FOLDERS = {
    "torchvision": datasets.ImageFolder,
    "with stored pixels": lambda *given: vision.ImageFolder(*given, cache=True),
    "cached whole": lambda *given: potluck.cache(datasets.ImageFolder(*given)),
}


@pytest.mark.parametrize("options", [{}, {"share": "s"}, {"collate_fn": list}], ids=str)
@pytest.mark.parametrize("size", [(30, 27), (256, 256), 20], ids=["small", "large", "ragged"])
@pytest.mark.parametrize("name", FOLDERS)
def test_a_folders_last_step_gives_torchs_bits_wherever_it_is_done(photos, name, size, options):
    recipe = transforms.Compose([transforms.Resize(size), *TENSOR])
    expected = [image for image, _ in datasets.ImageFolder(photos, recipe)]
    dataset = FOLDERS[name](photos, recipe)
    with potluck.DataLoader(dataset, 1 if size == 20 else 6, num_workers=1, **options) as loader:
        for _ in range(2):
            is_list = "collate_fn" in options
            batches = [[it for it, _ in batch] if is_list else batch[0] for batch in loader]
            images = [image for batch in batches for image in batch]
            assert len(images) == 12 and all(map(torch.equal, images, expected))
    assert all(dataset[index][0].equal(expected[index]) for index in range(12))


def test_a_cached_folder_stores_bytes_and_a_subclass_gets_real_tensors(photos):
    class Doubled(datasets.ImageFolder):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] * 2

    recipe = transforms.Compose([transforms.Resize((256, 256)), *TENSOR])
    cached = potluck.cache(datasets.ImageFolder(photos, recipe))
    [(images, _)] = potluck.DataLoader(cached, 12, num_workers=1)
    [doubled] = potluck.DataLoader(Doubled(photos, recipe), 12, num_workers=1)
    assert doubled.equal(2 * images) and 0 < cached.stats().size_bytes < images.nbytes / 3


def test_a_cached_folder_stores_every_good_image_of_a_batch(tmp_path):
    (tmp_path / "a").mkdir()
    noise = np.random.default_rng(0).integers(0, 256, (40, 64, 64, 3), np.uint8)
    for index, pixels in enumerate(noise):
        Image.fromarray(pixels).save(tmp_path / f"a/{index:02}.jpg")
    (tmp_path / "a/20.jpg").write_bytes((tmp_path / "a/20.jpg").read_bytes()[:1500])
    folder = datasets.ImageFolder(tmp_path, transforms.Compose([transforms.Resize(32), *TENSOR]))
    cached, good = potluck.cache(folder, version="1"), [*range(20), *range(21, 40)]
    with pytest.raises(OSError, match="truncated"):
        list(potluck.DataLoader(cached, 40, num_workers=1))
    assert entries_of_each_function() == [20]
    for _ in range(2):
        [(images, _)] = potluck.DataLoader(cached, 39, sampler=good, num_workers=1)
        assert images.equal(torch.stack([folder[index][0] for index in good]))
    assert cached.stats().hits == 20 + 39


def entries_of_each_function():
    return [row["entries"] for row in json.loads(harness.potluck("cache", "--json"))["functions"]]


SCRIPT = """
import sys, torch
from PIL import ImageFile
from torchvision import datasets, transforms

ImageFile.ImageFile.load_end = lambda image: print("decoded", file=sys.stderr)
torch.manual_seed(0)
recipe = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
dataset = datasets.ImageFolder("photos", recipe)
if __name__ == "__main__":
    for workers in (2, 0):
        loader = torch.utils.data.DataLoader(dataset, 4, True, num_workers=workers)
        print([images.tolist() for images, _ in loader])
"""


def test_the_command_keeps_decoded_pixels(photos):
    def run(*command):
        command = [sys.executable, *command, "train.py"]
        done = subprocess.run(command, cwd=photos.parent, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout, done.stderr.count("decoded")

    (photos.parent / "train.py").write_text(SCRIPT)
    cached = "-m", "potluck", "run", "--cache", "1 gib"
    expected, _ = run()
    output, decoded = run(*cached)
    assert output == expected and decoded >= 12

    # A file changes, and keeps its times.
    stamp = (photos / "a/0.jpg").stat()
    (photos / "a/0.jpg").write_bytes(encoded(picture(1, 30, 30)))
    os.utime(photos / "a/0.jpg", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert run(*cached) == (run()[0], 1)


@pytest.mark.parametrize("size", ["50", "plenty", "-1GB"])
def test_a_bad_size_is_refused(size):
    command = [sys.executable, "-m", "potluck", "run", f"--cache={size}", "train.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "such as 50GB" in done.stderr
