"""An ordinary training script, which knows nothing of Potluck.

It trains on the images in the folder `train`, and tests on those in `test`.
"""

import argparse
import sys
import time
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate
from torchvision import datasets, transforms


def count(image: Any) -> Any:
    """Adds a byte to a file, whose size is then the number of images decoded by all processes."""
    with open("decoded", "ab", buffering=0) as tally:
        tally.write(b".")
    return image


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--count", action="store_true")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    augment = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    finish = [transforms.ToTensor(), normalize]
    steps = [count, *augment, *finish] if args.count else [*augment, *finish]
    dataset = datasets.ImageFolder("train", transforms.Compose(steps))
    loader = DataLoader(dataset, 32, True, num_workers=args.workers, persistent_workers=True)

    # The model is tiny and sees every 16th pixel, so the loop waits for images as with a GPU.
    layers = nn.Linear(3 * 14 * 14, 64), nn.ReLU(), nn.Linear(64, len(dataset.classes))
    model = nn.Sequential(nn.Flatten(), *layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    test = datasets.ImageFolder("test", transforms.Compose([transforms.Resize((14, 14)), *finish]))
    test_images, test_labels = default_collate(list(test))

    # The demo leaves the start-up out of its figures, and lets the jobs of a sweep begin together.
    print(time.process_time(), flush=True)
    sys.stdin.read()

    for epoch in range(args.epochs):
        optimizer.param_groups[0]["lr"] = args.lr * (1 - epoch / args.epochs)
        began, losses = time.monotonic(), []
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images[..., ::16, ::16]), labels)
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            losses.append(loss.item())
        seconds = time.monotonic() - began
        # Classes are compared by name, since a small test set may lack some.
        pairs = zip(model(test_images).argmax(1), test_labels, strict=True)
        right = sum(dataset.classes[guess] == test.classes[label] for guess, label in pairs)
        print(sum(losses) / len(losses), seconds, right / len(test), flush=True)
