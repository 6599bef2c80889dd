"""One trainer of the demo: an ordinary script that reads from a `DataLoader`."""

from collections.abc import Iterator

import numpy as np

from potluck import DataLoader
from potluck._commands.demo.images import AugmentedImages
from potluck._commands.demo.model import Classifier
from potluck._commands.demo.processes import Message, serve


def train(
    data: str, tally: str, learning_rate: float, epochs: int, workers: int, share: str | None
) -> Iterator[Message]:
    arrays = np.load(data)
    examples = list(zip(arrays["paths"].tolist(), arrays["labels"].tolist(), strict=True))
    model = Classifier(int(arrays["classes"]))
    with DataLoader[object](
        AugmentedImages(examples, tally),
        batch_size=32,
        shuffle=True,
        num_workers=workers,
        persistent_workers=True,
        share=share,
        output="numpy",
    ) as loader:
        for epoch in range(epochs):
            for images, labels in loader:
                model.step(images, labels, learning_rate * (1 - epoch / epochs))
                yield {"samples": len(labels)}
    accuracy = model.accuracy(arrays["test_images"], arrays["test_labels"])
    yield {"accuracy": accuracy}


def main() -> None:
    serve(train)
