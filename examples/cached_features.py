"""Linear probes on a frozen ResNet-18, whose features only the first run of this script computes.

    python examples/cached_features.py

The encoder is too dear to run again for a recheck, and on a GPU it repeats only roughly. So
`version=` vouches for its code. Its weights are data, so other weights get entries of their own.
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
