"""`potluck.vision` gives what torchvision gives."""

import pickle
import random

import numpy as np
import pytest
import timm.data
import torch
from pictures import encoded, huge_png, opened, picture
from PIL import Image, ImageFile, ImageOps
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from forked import noted, together
from potluck import DataLoader
from potluck.vision import GaussianBlur, ImageFolder, Pipeline

pytestmark = pytest.mark.slow

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
FILTERS = [v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC]


def seeded(seed, make):
    """The result, and the next draws after it."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return make(), (random.random(), np.random.rand(), torch.rand(1).item())


def assert_same(transform, data, seed=0):
    expected, draws = seeded(seed, lambda: transform(opened(data).convert("RGB")))
    result, own_draws = seeded(seed, lambda: Pipeline(transform)(data))
    assert type(result) is type(expected) and own_draws == draws
    if torch.is_tensor(result):
        assert result.stride() == expected.stride()
    result, expected = np.asarray(result), np.asarray(expected)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    is_same = result.tobytes() == expected.tobytes()
    assert is_same, transform


def random_recipe(rng):
    t = rng.choice([v1, v2])
    side, filter = rng.choice([1, 7, 32, 61, 224]), rng.choice(FILTERS)
    geometry = rng.choice(
        [
            [t.RandomResizedCrop(side, interpolation=filter)],
            [t.RandomResizedCrop((side, 40), (0.01, 1), (0.2, 5), filter)],
            [t.Resize(side + rng.randrange(33), filter), t.CenterCrop(side)],
            [t.Resize(side + 8, filter), t.RandomCrop((side, side + 3))],
            [t.Resize((side, 50), filter)],
            [t.Resize(20, filter, max_size=100)],
            [t.CenterCrop(side), t.Resize(48, filter)],
            [t.RandomCrop(side, padding=2, pad_if_needed=True)],
        ]
    )
    for flip in (t.RandomHorizontalFlip(), t.RandomVerticalFlip()):
        geometry.insert(rng.randrange(len(geometry) + 1), flip)
    endings = [[], [t.PILToTensor()], [v1.ToTensor(), t.Normalize(MEAN, STD)]]
    endings.append(
        [t.PILToTensor(), t.ConvertImageDtype(torch.float32), t.Normalize([0.5], [0.25])]
    )
    endings.append([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), t.Normalize(MEAN, STD)])
    endings.append([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()])
    return t.Compose([t.Compose(geometry), *rng.choice(endings)])


@pytest.mark.parametrize("first_seed", range(0, 600, 100))
def test_random_recipes_on_random_sizes(first_seed):
    for seed in range(first_seed, first_seed + 100):
        rng = random.Random(seed)
        width, height = (rng.choice([rng.randint(6, 12), rng.randint(12, 400)]) for _ in range(2))
        assert_same(random_recipe(rng), encoded(picture(seed, width, height)), seed)


TRAINING = v1.Compose(
    [v1.RandomResizedCrop(32), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)]
)
RECIPES = {
    "v1": TRAINING,
    "v2": v2.Compose(
        [
            v2.RandomResizedCrop(32, antialias=True),
            v2.TrivialAugmentWide(interpolation=FILTERS[0]),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    ),
    "colours": v1.Compose(
        [v1.ColorJitter(0.4, 0.4, 0.4, 0.1), v1.RandomGrayscale(), v1.RandAugment(), v1.ToTensor()]
    ),
    "timm's RandAugment": timm.data.create_transform(
        32, True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic"
    ),
    "timm training": timm.data.create_transform(
        32, True, interpolation="random", color_jitter=None
    ),
    "timm validation": timm.data.create_transform(32, interpolation="bicubic"),
}


@pytest.mark.parametrize("name", RECIPES)
def test_the_usual_recipes_are_native_throughout(name):
    assert "as is" not in repr(Pipeline(RECIPES[name]))
    for seed in range(60):
        size = [(200, 150), (41, 97), (1, 1), (2, 9)][seed % 4]
        assert_same(RECIPES[name], encoded(picture(seed, *size)), seed)


def test_a_tensor_is_resized_by_torch():
    steps = [v2.ToImage(), v2.RandomResizedCrop(32, antialias=True)]
    transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
    assert ways_of(transform) == ["native", "as is", "native", "native"]
    for seed in range(20):
        assert_same(transform, encoded(picture(seed, 80, 60)), seed)


def ways_of(transform):
    return [line.split("  ")[2].strip() for line in repr(Pipeline(transform)).splitlines()[2:]]


class Inverted(v1.RandomHorizontalFlip):
    def forward(self, image):
        return image.point(lambda level: 255 - level)


@pytest.mark.parametrize(
    "step",
    [Inverted(), v1.GaussianBlur(5), v1.ElasticTransform(sigma=2.0), ImageOps.grayscale],
    ids=lambda step: type(step).__name__,
)
def test_an_unknown_step_runs_in_its_place(step):
    steps = [v1.RandomResizedCrop(32), step, v1.RandomHorizontalFlip(), v1.ToTensor()]
    transform = v1.Compose([*steps, v1.RandomErasing(1), v1.Normalize([0.5], [0.25])])
    for seed in range(5):
        assert_same(transform, encoded(picture(seed, 80, 60)), seed)
    assert ways_of(transform) == ["native", "as is", "native", "native", "as is", "as is"]


def test_two_resizes_and_a_step_that_changes():
    transform = v1.Compose([v1.Resize(50), v1.RandomHorizontalFlip(1), v1.Resize((20, 30))])
    data, pipeline = encoded(picture(1, 90, 70)), Pipeline(transform)
    assert_same(transform, data)
    transform.transforms[2].size = (8, 9)
    assert pipeline(data).size == (9, 8)


class Doubled(v1.Normalize):
    def forward(self, tensor):
        return 2 * super().forward(tensor)


def with_hook():
    step = v1.Normalize(MEAN, STD)
    step.register_forward_hook(lambda _, inputs, output: output.flip(1))
    return step


@pytest.mark.parametrize(
    "step",
    [
        Doubled(MEAN, STD),
        with_hook(),
        v1.Normalize(torch.rand(3, 50, 70), STD),
        v1.Normalize(MEAN, STD, inplace=True),
        v1.Normalize(0.5, 0.25),
        v1.ConvertImageDtype(torch.float16),
        v1.ConvertImageDtype(torch.uint8),
    ],
    ids=["subclass", "hook", "mean image", "in place", "scalars", "half", "bytes"],
)
def test_odd_steps_after_the_conversion(step):
    assert_same(v1.Compose([v1.ToTensor(), step]), encoded(picture(1, 70, 50)))


def test_a_mean_that_changes_and_a_step_that_refuses():
    transform = v1.Compose([v1.ToTensor(), v1.Normalize([0.5, 0.5, 0.5], STD)])
    assert_same(transform, data := encoded(picture(1, 70, 50)))
    transform.transforms[1].mean[1] = 0.25
    assert_same(transform, data)
    transform.transforms[1].std = [0, 1, 1]
    with pytest.raises(ValueError, match="std evaluated to zero"):
        Pipeline(transform)(data)


@pytest.mark.parametrize("kernel_size", [1, 3, (5, 9), 23])
@pytest.mark.parametrize(
    "first", [lambda image: image, ImageOps.grayscale, v1.PILToTensor(), v1.ToTensor()]
)
def test_the_separable_blur_is_within_two_levels(kernel_size, first):
    for seed in range(9):
        image = first(picture(seed, 12 + 7 * seed, 40 - 3 * seed))
        (result, draws), (expected, expected_draws) = (
            seeded(seed, lambda: make(kernel_size, (0.1, 4))(image))  # noqa: B023
            for make in (GaussianBlur, v1.GaussianBlur)
        )
        assert type(result) is type(expected) and draws == expected_draws
        result, expected = np.asarray(result), np.asarray(expected)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        level = 1 if result.dtype == np.uint8 else 1 / 255
        assert np.abs(result.astype(float) - expected).max() <= 2 * level


@pytest.fixture
def folder(tmp_path):
    image, turned = picture(1, 70, 50), Image.Exif()
    turned[0x0112] = 6
    files = {
        "a/cmyk.jpg": encoded(image.convert("CMYK"), "JPEG"),
        "a/grey.jpg": encoded(image.convert("L"), "JPEG"),
        "a/progressive.jpg": encoded(image, "JPEG", progressive=True),
        "a/tiny.jpg": encoded(picture(1, 1, 1), "JPEG"),
        "b/alpha.png": encoded(image.convert("RGBA"), "PNG"),
        "b/exif.jpg": encoded(image, "JPEG", exif=turned),
        "b/palette.JPEG": encoded(image.convert("P"), "PNG"),
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    return tmp_path


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("transform", [None, v1.PILToTensor()])
def test_a_real_folder(folder, cache, transform):
    ours = ImageFolder(folder, transform, str, cache=cache)
    theirs = datasets.ImageFolder(folder, transform, str)
    assert isinstance(ours, datasets.ImageFolder) and ours.samples == theirs.samples
    for index in [*range(7)] * 2:
        (image, label), (expected, expected_label) = ours[index], theirs[index]
        assert type(image) is type(expected) and label == expected_label
        assert np.array_equal(image, expected)


def test_a_loader_of_ones_own(folder):
    def grey(path):
        return Image.open(path).convert("L")

    assert ImageFolder(folder, v1.ToTensor(), loader=grey, cache=True)[0][0].shape == (1, 50, 70)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (encoded(picture(1, 99, 99), "JPEG")[:-900], "truncated"),
        (b"", "cannot identify"),
        (huge_png(), "exceeds limit"),
    ],
    ids=["truncated", "empty", "huge"],
)
def test_a_bad_file_is_named_and_can_be_skipped(folder, cache, data, cause):
    (folder / "a/bad.jpg").write_bytes(data)
    dataset = ImageFolder(folder, TRAINING, cache=cache)
    with pytest.raises(Exception, match=rf"a/bad\.jpg.*{cause}"):
        dataset[0]
    with DataLoader(dataset, 4, num_workers=1, on_error="skip") as loader:
        assert sum(len(labels) for _, labels in loader) == 8 and loader.stats().skipped == 1


def test_the_cache_decodes_once_and_every_crop_is_fresh(folder, monkeypatch):
    decoded = []
    monkeypatch.setattr(ImageFile.ImageFile, "load_end", lambda image: decoded.append(image.size))
    path = folder / "a/progressive.jpg"
    crops = [Pipeline(TRAINING, cache="1 GiB")(path) for _ in range(3)]
    assert not torch.equal(crops[0], crops[1]) and not torch.equal(crops[1], crops[2])
    other = pickle.loads(pickle.dumps(Pipeline(v1.PILToTensor(), cache=True)))
    assert other(str(path)).shape == (3, 50, 70) and len(decoded) == 1
    path.write_bytes(encoded(picture(1, 9, 8), "JPEG"))
    assert other(path).shape == (3, 8, 9)


def test_the_cache_keeps_info_and_respects_a_new_limit_on_pixels(folder, monkeypatch):
    pipeline, path = Pipeline(None, cache=True), folder / "b/exif.jpg"
    for _ in range(3):
        image = pipeline(path)
        assert image == Image.open(path).convert("RGB")
        image.info.clear()
        image.putpixel((0, 0), 0)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(Image.DecompressionBombError):
        pipeline(path)


def test_a_result_is_the_callers_own():
    pipeline = Pipeline(v1.Compose([v1.Resize(224), v1.ToTensor()]))
    kept = [pipeline(encoded(Image.new("RGB", (9, 9), (level,) * 3), "PNG")) for level in (0, 255)]
    pipeline(encoded(picture(1, 9, 9))).zero_()
    assert [round(float(image.mean()), 4) for image in kept] == [0, 1]


@pytest.mark.parametrize("cache", [False, True])
def test_jobs_share_a_folder_unless_their_steps_differ(folder, cache):
    def job(number, meet):
        transform = v1.Compose([v1.RandomResizedCrop(8 + number // 2), v1.ToTensor()])
        dataset = ImageFolder(folder, transform, cache=cache)
        dataset.samples *= 40
        loader = DataLoader(dataset, 8, True, num_workers=1, share="s")
        with noted() as warnings:
            # The odd job joins last. A job that met it before its like would rightly warn.
            for has_turn in (number < 2, number == 2):
                if has_turn:
                    next(batches := iter(loader))
                meet()
            list(batches)
            meet()
        return loader.stats().hits, " ".join(warnings)

    (hits, quiet), (other_hits, _), (_, warning) = together(job, 3)
    assert hits + other_hits > 100 and not quiet and "(9, 9) against (8, 8)" in warning


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Pipeline([v1.ToTensor()]), "transform must be callable"),
        (lambda: Pipeline(None, cache="plenty"), "a size such as"),
        (lambda: Pipeline(None, cache=[]), "cache must be"),
        (lambda: Pipeline(None)(3), "a path or bytes, not a int"),
    ],
)
def test_bad_arguments_are_named(make, complaint):
    with pytest.raises(ValueError, match=complaint):
        make()
