"""Training with workers that are Ray actors.

It uses the cluster that RAY_ADDRESS names or that `ray start` made, or else starts a local one.

    python examples/ray_workers.py
"""

import torch
from stripes import CLASSES, SIDE, Stripes

from potluck import DataLoader

torch.manual_seed(0)
model = torch.nn.Linear(SIDE * SIDE, CLASSES)
optimizer = torch.optim.SGD(model.parameters(), lr=0.003)

# Actors take seconds to start, so they are kept from one epoch to the next.
loader = DataLoader(
    Stripes(1024), 32, shuffle=True, num_workers=2, persistent_workers=True, executor="ray"
)
for epoch in range(3):
    samples, total = 0, 0.0
    for images, labels in loader:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        samples, total = samples + len(labels), total + loss.item()
    print(f"epoch {epoch}: {samples} samples, loss {total / len(loader):.3f}")
