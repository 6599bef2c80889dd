"""The dataset. It has a module of its own so that `potluck lend` can import it too."""

import time

import numpy as np

FEATURES, CLASSES = 32, 4


class SlowPoints:
    """Noisy points around four centres, each as slow to get as a read from an object store."""

    def __len__(self):
        return 512

    def __getitem__(self, index):
        time.sleep(0.002)
        label = index % CLASSES
        point = np.random.normal(size=FEATURES).astype(np.float32)
        point[label] += 4
        return point, label


def build():
    return SlowPoints()
