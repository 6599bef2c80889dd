"""A toy dataset for the examples, which needs no download."""

import numpy as np

SIDE, CLASSES = 16, 4


class Stripes:
    """Noisy stripes, labelled by their direction. Training images get a random shift each time."""

    def __init__(self, length, augment=True):
        self.length, self.augment = length, augment

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        label = index % CLASSES
        angle = np.pi * label / CLASSES
        shift = np.random.uniform(-1, 1) if self.augment else 0
        y, x = np.mgrid[:SIDE, :SIDE]
        image = np.sin(x * np.cos(angle) + y * np.sin(angle) + shift)
        noise = np.random.default_rng([self.length, index]).normal(0, 3, image.shape)
        return (image + noise).astype(np.float32).ravel(), label
