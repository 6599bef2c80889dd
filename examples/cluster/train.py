"""DDP on the CPUs of any number of hosts.

    potluck launch --nproc-per-node 2 examples/cluster/train.py --epochs 3

The script names no host, because `potluck launch` finds them in the scheduler's variables.
"""

import argparse

import data
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from potluck import DataLoader


def train(epochs):
    dataset = data.build()
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=16, sampler=sampler, num_workers=1, share="points")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(data.FEATURES, data.CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(epochs):
        loader.set_epoch(epoch)
        totals = torch.zeros(2)
        for points, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(points), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            totals += len(labels) * torch.tensor([1, loss.item()])
        dist.all_reduce(totals)
        if dist.get_rank() == 0:
            samples, loss = totals.tolist()
            print(f"epoch {epoch}: {samples:.0f} samples, loss {loss / samples:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    epochs = parser.parse_args().epochs
    dist.init_process_group("gloo")
    train(epochs)
    dist.destroy_process_group()
