"""A separate torch DataLoader in each trainer."""

import torch

TRAINERS_HOLD_DATA = True


def arguments(job):
    """Potluck gets the same."""
    torch.default_generator.seed()  # Forks would otherwise all shuffle alike.
    return {
        "batch_size": job.batch_size,
        "shuffle": True,
        "num_workers": job.setting,
        "persistent_workers": job.setting > 0,
    }


def open_loader(job, dataset, _number):
    return torch.utils.data.DataLoader(dataset, **arguments(job))
