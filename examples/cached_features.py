"""Linear probes on a frozen ResNet-18, whose features only the first run of this script computes.

    python examples/cached_features.py

The cache normally computes a few of its hits again, to check them. The encoder is too costly for
that, and on a GPU its results vary a little, so `version=` turns those checks off. The cache then
compares the version in place of the code. It still notices if the weights change.
"""

import torch
from linear_probes import CLASSES, load_encoder, stripes

import potluck

IMAGES, HELD_OUT, SIZE, EPOCHS = 192, 64, 96, 5
LEARNING_RATES = (0.001, 0.01, 0.1)

encode = load_encoder()


# Change the version with the code of the encoder or of its preprocessing.
@potluck.cache(version="1")
def features(image):
    return encode(image[None])[0]


class Features:
    def __init__(self, indices):
        self.indices = indices

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, position):
        index = self.indices[position]
        return features(stripes(index, SIZE)), index % CLASSES


def trial(learning_rate):
    train = potluck.DataLoader(Features(range(HELD_OUT, IMAGES)), 16, shuffle=True)
    [(held_out, answers)] = potluck.DataLoader(Features(range(HELD_OUT)), HELD_OUT)
    probe = torch.nn.Linear(held_out.shape[1], CLASSES)
    optimizer = torch.optim.Adam(probe.parameters(), learning_rate)
    for _ in range(EPOCHS):
        for inputs, labels in train:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(probe(inputs), labels).backward()
            optimizer.step()
    return (probe(held_out).argmax(1) == answers).float().mean().item()


def main():
    for learning_rate in LEARNING_RATES:
        print(f"learning rate {learning_rate}: accuracy {trial(learning_rate):.2f}")
    stats = features.stats()
    print(f"{stats.misses} images were encoded, and the cache saved {stats.saved_seconds:.1f} s")


if __name__ == "__main__":
    main()
