"""The data that every loader but tf.data reads. Ray's workers import this, so torch is optional."""

import math
import random

import cv2
import numpy as np

from .job import READY_SHAPES, SIDE

MIXED_IMAGES = 2048
IMAGENET_FILES = 1_281_167
_MEAN = np.float32([104, 116, 124]).reshape(3, 1, 1)
_SCALE = 1 / np.float32([57, 57, 58]).reshape(3, 1, 1)

cv2.setNumThreads(0)


class Jpegs:
    """Decode, random resized crop and flip. The label is the index."""

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = cv2.imread(self.paths[index])
        height, width, _ = image.shape
        area, aspect = height * width * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        rows = min(height, round(math.sqrt(area / aspect)))
        columns = min(width, round(math.sqrt(area * aspect)))
        top, left = random.randint(0, height - rows), random.randint(0, width - columns)
        image = cv2.resize(image[top : top + rows, left : left + columns], (SIDE, SIDE))
        return cv2.flip(image, 1) if random.random() < 0.5 else image, index


class NormalizedJpegs(Jpegs):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        image = np.ascontiguousarray(image.transpose(2, 0, 1), np.float32)
        image -= _MEAN
        image *= _SCALE
        return image, label


class CountedJpegs(Jpegs):
    """The size of the file `tally` counts the decodes of all processes."""

    def __init__(self, paths, tally):
        super().__init__(paths)
        self.tally = tally

    def __getitem__(self, index):
        with open(self.tally, "ab", buffering=0) as tally:
            tally.write(b".")
        return super().__getitem__(index)


class ReadyBatches:
    """Each item is a whole batch that costs nothing to make, so only transport is measured."""

    def __init__(self, shape):
        self.batch = ready_batch(shape)

    def __len__(self):
        return 50_000

    def __getitem__(self, index):
        return (self.batch,)


class FilePaths:
    """As many paths and labels as ImageNet has. No file is read, which keeps a pass short."""

    def __init__(self):
        self.samples = [
            (f"/data/train/n{index % 1000:08}/image_{index:08}.JPEG", index % 1000)
            for index in range(IMAGENET_FILES)
        ]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return len(path), label


def ready_batch(shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def jpeg_paths(job):
    return sorted(map(str, job.images.glob("*/*.jpg")))


def tally_path(job):
    return job.scratch / "tally"


def _tensors(is_stock):
    import torch

    draw = torch.Generator().manual_seed(0)
    features = torch.rand(60_000, 32, generator=draw)
    stock = torch.utils.data.TensorDataset
    # Potluck knows nothing about a subclass, and so reads it sample by sample.
    return (stock if is_stock else type("Rows", (stock,), {}))(
        features, torch.arange(len(features))
    )


def build(job):
    match job.data:
        case "jpeg":
            return Jpegs(jpeg_paths(job))
        case "jpeg-float32":
            return NormalizedJpegs(jpeg_paths(job))
        case "jpeg-counted":
            return CountedJpegs(jpeg_paths(job)[:MIXED_IMAGES], str(tally_path(job)))
        case "tensors" | "tensors-subclass":
            return _tensors(is_stock=job.data == "tensors")
        case "paths":
            return FilePaths()
        case size:
            return ReadyBatches(READY_SHAPES[size])
