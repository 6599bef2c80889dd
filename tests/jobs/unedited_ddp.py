"""A DDP script that knows nothing of Potluck."""

import torch
from torch.utils.data import DataLoader, DistributedSampler

from jobs.common import BATCH, Numbers, job, pairs

with job() as (_, report):
    loader = DataLoader(Numbers(), BATCH, shuffle=True, num_workers=1)
    report["unseeded"] = [pair for batch in loader for pair in pairs(batch)]
    samplers = {
        "own shard": DistributedSampler(Numbers()),
        "same shard": DistributedSampler(Numbers(), num_replicas=1, rank=0),
        "no shard": torch.utils.data.RandomSampler(Numbers()),
    }
    for name, sampler in samplers.items():
        torch.manual_seed(5)
        loader = DataLoader(Numbers(), BATCH, sampler=sampler, num_workers=1)
        report[name] = [pair for batch in loader for pair in pairs(batch)]
