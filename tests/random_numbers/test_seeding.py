import os
import random
from types import SimpleNamespace

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Stay off the network.

import albumentations
import cv2
import numpy as np
import torch

from potluck._objects.search import held_generators
from potluck._random.seeding import Seeder

GLOBAL_GENERATOR = np.random.default_rng()


def make_draw():
    """A function that draws once from each kind of generator, held in each way."""
    held = SimpleNamespace(
        python=[random.Random(), random.Random()],
        numpy={
            "default": np.random.default_rng(),
            "philox": np.random.Generator(np.random.Philox()),
            "legacy": np.random.RandomState(),
            "mixed": np.random.RandomState(np.random.PCG64()),
        },
        torch=torch.Generator(),
    )

    def draw():
        return [
            random.random(),
            np.random.random(),
            torch.rand(1, dtype=torch.float64).item(),
            GLOBAL_GENERATOR.random(),
            torch.rand(1, dtype=torch.float64, generator=held.torch).item(),
            *(generator.gauss(0, 1) for generator in held.python),
            *(generator.normal() for generator in held.numpy.values()),
        ]

    return draw


def seeded(seeder, draw, seed):
    seeder.seed(seed)
    return draw()


def test_a_seed_decides_every_draw_and_streams_are_distinct():
    draw, other = make_draw(), make_draw()
    seeder = Seeder(held_generators(draw))
    first = seeded(seeder, draw, 1)
    assert seeded(seeder, draw, 1) == first == seeded(Seeder(held_generators(other)), other, 1)
    draws = [x for seed in (0, 1, 2**32 + 1, 2**64 - 1) for x in seeded(seeder, draw, seed)]
    assert len(set(draws)) == len(draws)


def test_preserved_restores_every_generator():
    draw = make_draw()
    seeder = Seeder(held_generators(draw))
    seeded(seeder, draw, 1)
    expected = draw()
    seeded(seeder, draw, 1)
    with seeder.preserved():
        seeded(seeder, draw, 2)
    assert draw() == expected


def test_opencv_is_seeded_and_does_not_keep_a_sample_seed():
    def draw():
        return cv2.randu(np.zeros(4), 0, 1).tolist()

    seeder = Seeder()
    assert seeded(seeder, draw, 1) == seeded(seeder, draw, 1) != seeded(seeder, draw, 2)
    with seeder.preserved():
        seeder.seed(1)
    assert draw() != seeded(seeder, draw, 1)


def test_albumentations_follows_the_seed():
    image = np.arange(64 * 64, dtype=np.float32).reshape(64, 64) / 4096

    def crops(seeds):
        augment = albumentations.Compose(
            [albumentations.RandomCrop(8, 8), albumentations.GaussNoise(p=1)], seed=7
        )
        seeder = Seeder(held_generators(augment))
        return [seeded(seeder, lambda: augment(image=image)["image"].tobytes(), s) for s in seeds]

    assert crops([1, 2, 3]) == crops([3, 2, 1])[::-1]
    assert len(set(crops([1, 2, 3]))) == 3


def test_generators_are_found_behind_a_declared_fingerprint():
    class Dataset:
        def __init__(self):
            self.generator = random.Random()

        def __getitem__(self, _):
            return self.generator.random(), GLOBAL_GENERATOR.random()

        def __potluck_fingerprint__(self):
            return "v1"

    dataset = Dataset()
    seeder = Seeder(held_generators(dataset))
    assert seeded(seeder, lambda: dataset[0], 1) == seeded(seeder, lambda: dataset[0], 1)


def test_a_long_table_is_searched_whole_only_if_it_begins_with_generators():
    class Unread:
        def __potluck_fingerprint__(self):
            visits.append(self)

    visits, generators = [], [random.Random() for _ in range(1000)]
    assert held_generators([Unread() for _ in range(10_000)], generators) == generators
    assert len(visits) < 1000
