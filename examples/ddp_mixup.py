"""DDP with mixup in `collate_fn`, and a checkpoint that resumes in the middle of an epoch.

    torchrun --nproc-per-node 2 examples/ddp_mixup.py run.pt --stop-after 20
    torchrun --nproc-per-node 2 examples/ddp_mixup.py run.pt

The second run may have another number of processes. Jobs with another --alpha share their
samples with this one, because `collate_fn` runs separately for each job.
"""

import argparse
import functools
from pathlib import Path

import torch
import torch.distributed as dist
from stripes import CLASSES, SIDE, Stripes
from torch.utils.data import DistributedSampler, default_collate

from potluck import DataLoader

EPOCHS = 3


def mixup(samples, alpha):
    images, labels = default_collate(samples)
    targets = torch.nn.functional.one_hot(labels, CLASSES).float()
    weight = torch.distributions.Beta(alpha, alpha).sample()
    return images.lerp(images.flip(0), weight), targets.lerp(targets.flip(0), weight)


def save(path, model, loader):
    # Each rank has its own samples left, so the checkpoint needs the states of all.
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, loader.state_dict())
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "loader": states}, path)


def train(options):
    """Returns how many samples this rank trained on."""
    dataset = Stripes(1024)
    loader = DataLoader(
        dataset,
        batch_size=32,
        sampler=DistributedSampler(dataset),
        num_workers=1,
        collate_fn=functools.partial(mixup, alpha=options.alpha),
        share="stripes",
        order="any",  # Lets jobs share even if their seeds, epochs or world sizes differ.
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(SIDE * SIDE, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if options.checkpoint.exists():
        stored = torch.load(options.checkpoint, weights_only=True)
        model.load_state_dict(stored["model"])
        loader.load_state_dict(stored["loader"])

    steps = 0
    for epoch in range(loader.state_dict()["epoch"], EPOCHS):
        loader.set_epoch(epoch)
        for images, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), targets).backward()
            optimizer.step()
            steps += 1
            if steps == options.stop_after:
                save(options.checkpoint, model, loader)
                return loader.stats().delivered
        save(options.checkpoint, model, loader)
    return loader.stats().delivered


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--alpha", type=float, default=0.2)
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    samples = torch.tensor(train(options))
    dist.all_reduce(samples)
    if dist.get_rank() == 0:
        print(f"trained on {samples} samples")
    dist.destroy_process_group()
