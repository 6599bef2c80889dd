"""An ordinary training script, which knows nothing of Potluck: `python train.py FOLDER EPOCHS`."""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    recipe = transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    dataset = datasets.ImageFolder(sys.argv[1], recipe)
    loader = DataLoader(dataset, 32, shuffle=True, num_workers=2, persistent_workers=True)

    # The model is tiny, so that the loop waits for its images as it would with a GPU.
    layers = nn.Linear(3 * 14 * 14, 64), nn.ReLU(), nn.Linear(64, len(dataset.classes))
    model = nn.Sequential(nn.MaxPool2d(1, stride=16), nn.Flatten(), *layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    for _ in range(int(sys.argv[2])):
        began, losses = time.monotonic(), []
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            losses.append(loss.item())
        print(sum(losses) / len(losses), time.monotonic() - began, flush=True)
