"""Generates sweeps: jobs that run nearly the same script at once, under one share name."""

import random
from dataclasses import replace

from script_datasets import GLOBAL_DRAWS
from script_model import Dataset, Job, Loader, Script, Step

# Each theme makes one hazard likely, and leaves the rest of the script to chance.
THEMES = ("ranks", "zipped", "labels", "folds", "ranks", "edits", "unseeded", "samplers", "plain")
ORDERS = {
    "ranks": ["shuffle", "shuffle", "sequential", "distributed", "repeating"],
    "zipped": ["shuffle", "random", "distributed"],
    "folds": ["shuffle"],
    "plain": ["shuffle", "random"],
    "unseeded": ["shuffle", "random"],
    "samplers": ["replacement", "weighted", "subset", "distributed", "repeating", "shuffle"],
}
WAYS = {"unseeded": "run", "plain": "class", "folds": "class"}
WORKERS = {"edits": [0, 0, 1], "unseeded": [1, 1, 2], "folds": [1, 1, 2]}


def script_in_company(seed, theme):
    rng = random.Random(seed)
    loaders = _loaders(rng, theme)
    count = 2 if theme == "ranks" else rng.choice([2, 2, 3])
    shapes = [_shape(rng, theme) for _ in range(2)]
    seeding = "none" if theme == "unseeded" else rng.choice(["none", "same", "own", "own"])
    usual_way, jobs = WAYS.get(theme) or rng.choice(["class", "class", "run"]), []
    for number in range(count):
        way = usual_way if rng.random() < 0.85 else rng.choice(["class", "run"])
        ranks = 2 if theme == "ranks" and (number == 0 or rng.random() < 0.4) else 1
        own = _varied(rng, theme, loaders, number)
        steps = []
        if seeding != "none":
            steps.append(
                Step("seed", 10 * number * (seeding == "own"), plus_rank=rng.random() < 0.6)
            )
        for epoch, shape in enumerate(shapes):
            steps += _between(rng, theme, own, epoch, number) if epoch else [Step("meet")]
            steps += _epoch(theme, own, shape, number, count)
        jobs.append(Job(way, own, steps, ranks))
    return Script(seed, jobs, share=f"sweep-{seed}")


def _loaders(rng, theme):
    order = rng.choice(ORDERS.get(theme, ["shuffle", "shuffle", "sequential", "distributed"]))
    seeds = {}
    if theme == "zipped" or (theme in ("ranks", "samplers") and rng.random() < 0.3):
        takes_seed = order in ("random", "replacement", "weighted", "subset")
        seeds = {"sampler_seed" if takes_seed else "generator": 7}
    sources = list(GLOBAL_DRAWS)
    if theme == "samplers" and not seeds:
        # Without workers, torch's next order depends on what the samples drew from its generator.
        sources.remove("torch")
    dataset = Dataset(
        "StampedMosaic" if theme == "folds" and rng.random() < 0.75 else "Stamped",
        rng.choice([301, 400] if theme == "folds" else [97, 160, 255]),
        draws=(rng.choice(sources),),
        labels=rng.choice(["read once", "read each time"]) if theme == "labels" else None,
    )
    by_rank = "seeds by rank" if theme == "ranks" and rng.random() < 0.4 else None
    first = Loader(dataset, order, drop_last=rng.random() < 0.2, worker_init=by_rank, **seeds)
    if theme == "zipped":
        return [first, replace(first, dataset=replace(dataset, name=rng.choice(["train", "soft"])))]
    if theme != "folds" and rng.random() < 0.25:
        return [first, Loader(replace(dataset, name="validation", length=40))]
    return [first]


def _varied(rng, theme, loaders, number):
    workers = rng.choice(WORKERS.get(theme, [0, 1, 1, 1, 1, 2]))
    options = {
        "batch_size": rng.choice([8, 16, 16]),
        "workers": workers,
        "persistent": workers > 0 and rng.random() < 0.4,
        "held_out_fold": number if theme == "folds" else None,
    }
    return [replace(loader, **options) for loader in loaders]


def _shape(rng, theme):
    # Labels must not change under workers that are still busy with an abandoned pass.
    if theme == "labels":
        return rng.choice(["together", "in turn"])
    return rng.choice(["together", "together", "together", "in turn", "abandoned"])


def _rewrite(number):
    return [Step("meet"), *([Step("rewrite_labels")] if number == 0 else []), Step("meet")]


def _between(rng, theme, loaders, epoch, number):
    steps, numbers = [], range(len(loaders) if theme == "zipped" else 1)
    if loaders[0].order in ("distributed", "repeating") and rng.random() < 0.7:
        steps += [Step("set_epoch", it, epoch) for it in numbers]
    if rng.random() < 0.2:
        steps += [Step("set_batch_size", it, 12) for it in numbers]
    if theme == "edits" and rng.random() < 0.6:
        steps.append(Step("edit_datasets"))
    return steps + (_rewrite(number) if theme == "labels" else [])


def _epoch(theme, loaders, shape, number, count):
    """Every job meets the others equally often, whatever else it does."""
    names = "ab" if theme == "zipped" else "a"
    start = [Step("iter", name, loader) for loader, name in enumerate(names)]
    start.append(Step("read", *names, batches=1))
    rest = []
    if theme == "edits" and not loaders[0].workers:
        rest += [Step("edit_datasets"), Step("read", *names, batches=2), Step("edit_datasets")]
    if len(loaders) > len(names):
        rest += [Step("iter", "v", 1), Step("read", "v"), Step("drop", "v")]
    rest.append(Step("read", *names, **({"batches": 3} if shape == "abandoned" else {})))
    rest.append(Step("drop", *names))
    if shape != "in turn":
        return [*start, Step("meet"), *rest, Step("meet")]
    steps = []
    for turn in range(count):
        steps += start + rest if turn == number else []
        steps += _rewrite(number) if theme == "labels" else [Step("meet")]
    return steps
