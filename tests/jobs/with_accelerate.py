import random

import accelerate
import torch

from jobs.common import (
    BATCH,
    SAMPLES,
    Numbers,
    Stream,
    job,
    loss_of,
    noting_warnings,
    pairs,
    refusal,
)
from potluck import DataLoader

# Accelerate calls this in a job of several CPU processes, and torch 2.1 lacks it.
vars(torch.cpu).setdefault("set_device", lambda device: None)


def accelerator_with(**options):
    loading = accelerate.DataLoaderConfiguration(**options)
    return accelerate.Accelerator(
        cpu=True, gradient_accumulation_steps=5, dataloader_config=loading
    )


def train(folder, make_loader, resumes):
    """Two epochs, with a checkpoint after two batches. Returns their samples and sync steps."""
    # Ranks and runs disagree about the seed, as they do in a script that sets none.
    torch.seed()
    accelerator, model = accelerator_with(dispatch_batches=False), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, make_loader())
    assert type(loader) is DataLoader
    if resumes:
        accelerator.load_state(folder)
        loader = accelerator.skip_first_batches(loader, 2)
    epochs, syncs = [[], []], []
    for epoch, seen in enumerate(epochs):
        for step, batch in enumerate(loader, 1):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                optimizer.step()
                optimizer.zero_grad()
            seen += pairs(batch)
            syncs += [step] * (accelerator.sync_gradients and epoch == 0)
            if (epoch, step) == (0, 2) and not resumes:
                accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return epochs, syncs


def gathered(loader, **options):
    accelerator = accelerator_with(**options)
    batches = accelerator.prepare(loader)
    return torch.cat([accelerator.gather_for_metrics(b["index"]) for b in batches]).tolist()


def weighted():
    sampler = torch.utils.data.WeightedRandomSampler([1.0] * SAMPLES, SAMPLES, replacement=False)
    return DataLoader(Numbers(), BATCH, sampler=sampler)


def saved_by_main_alone(folder):
    accelerator = accelerator_with()
    loader = accelerator.prepare(DataLoader(Numbers(), BATCH, shuffle=True))
    next(iter(loader))
    if accelerator.is_main_process:
        accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator.load_state(folder)
    return len(list(loader))


def device_of_batches():
    accelerator = accelerator_with()
    accelerator.state.device = torch.device("meta")
    return next(iter(accelerator.prepare(DataLoader(Numbers(), BATCH))))["index"].device.type


def as_stock(**options):
    """Whether an unshared loader gives torch's batches, between the same draws of the loop."""

    def run(make, workers):
        accelerate.utils.set_seed(7, device_specific=True)
        loader = make(Numbers(45), BATCH, shuffle=True, num_workers=workers)
        loader = accelerator.prepare(loader)
        return [(pairs(batch), random.random()) for _ in range(2) for batch in loader]

    accelerator = accelerator_with(**options)
    return [run(DataLoader, it) == run(torch.utils.data.DataLoader, it) for it in (0, 2)]


LOADERS = {
    "any": lambda: DataLoader(Numbers(), BATCH, shuffle=True, num_workers=1, share="job"),
    "fixed": lambda: DataLoader(Numbers(), BATCH, shuffle=True, num_workers=1, seed=3),
    "unseeded": lambda: DataLoader(Numbers(), BATCH, shuffle=True),
    "weighted": weighted,
    "stream": lambda: DataLoader(Stream(), BATCH),
}

with job() as (folder, report):
    for name, make_loader in LOADERS.items():
        report[name], report[f"{name} syncs"] = train(folder / name, make_loader, resumes=False)
        report[f"{name} resumed"], _ = train(folder / name, make_loader, resumes=True)
    report["as stock"] = as_stock() + as_stock(use_seedable_sampler=True)
    report["metrics"] = gathered(DataLoader(Numbers(45), BATCH, num_workers=1, share="metrics"))
    report["split metrics"] = gathered(DataLoader(Numbers(45), BATCH), split_batches=True)
    report["shuffled metrics"] = gathered(DataLoader(Numbers(45), BATCH, shuffle=True))
    report["shared metrics"] = gathered(DataLoader(Numbers(45), BATCH, True, share="metrics"))
    accelerator = accelerator_with()
    batches = accelerator.prepare(DataLoader(Numbers(45), BATCH, shuffle=True))
    lists = [accelerator.gather_for_metrics(batch["index"].tolist()) for batch in batches]
    report["object metrics"] = [index for indices in lists for index in indices]
    with noting_warnings(report, "main alone warnings"):
        report["main alone"] = saved_by_main_alone(folder / "main")

    accelerator = accelerator_with()
    prepared = accelerator.prepare(DataLoader(Numbers(), BATCH))
    report["total batch size"] = prepared.total_batch_size
    report["replacements"] = [
        refusal(lambda: accelerate.skip_first_batches(prepared, 2)),
        refusal(lambda: accelerate.data_loader.prepare_data_loader(DataLoader(Numbers()))),
    ]
    report["skip"] = refusal(lambda: accelerator.skip_first_batches(prepared, 2))
    report["dispatch"] = refusal(lambda: accelerator.prepare(DataLoader(Stream())))
    stock = accelerator.prepare(torch.utils.data.DataLoader(Numbers(), BATCH))
    report["stock skipped"] = len(stock) - len(accelerator.skip_first_batches(stock, 2))
    # A run that Potluck has sharded in its own way goes on so, though it no longer shares.
    report["any, then unshared"] = report["any"]
    report["any, then unshared resumed"], _ = train(folder / "any", LOADERS["unseeded"], True)
    report["device"] = device_of_batches()
