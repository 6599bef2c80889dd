"""Generates scripts of one process that shares nothing."""

import random
from dataclasses import replace

from script_datasets import GLOBAL_DRAWS, HELD_DRAWS
from script_model import Dataset, Job, Loader, Script, Step

ORDERS = [
    *("sequential", "shuffle", "shuffle", "shuffle", "random", "replacement", "weighted"),
    *("subset", "shard", "shard", "lazy", "lazy", "lazy batches"),
]
LARGEST_BATCH = 6


def script_alone(seed):
    rng = random.Random(seed)
    is_long = rng.random() < 0.1
    # A wrong draw would hide every later difference, so some scripts' samples draw nothing.
    is_plain = not is_long and rng.random() < 0.35
    loaders = [_loader(rng, _dataset(rng, "train", is_plain), is_plain)]
    if is_long:
        loaders = [_with_tiny_batches(rng, loaders[0])]
    elif rng.random() < 0.5:
        other = loaders[0].dataset if rng.random() < 0.3 else _dataset(rng, "other", is_plain)
        loaders.append(_loader(rng, other, is_plain))
    writer = _Writer(rng, loaders)
    steps = writer.long_passes() if is_long else writer.passes()
    return Script(seed, [Job(rng.choice(["class", "class", "run"]), loaders, steps)])


def _some(rng, choices, chance):
    return tuple(it for it in choices if rng.random() < chance)


def _dataset(rng, name, is_plain):
    kind = rng.choice(["Rows", "Rows", "Rows", "BatchedRows", "Stream"])
    length = rng.choice([2, 17, 70] if kind == "Stream" else [3, 12, 17, 24, 31])
    labels = rng.choice([None, None, "read once", "read each time"])
    if is_plain:
        return Dataset(kind, length, name, labels=labels)
    draws = _some(rng, GLOBAL_DRAWS, 0.5) + _some(rng, HELD_DRAWS, 0.15)
    traits = _some(rng, ["worker", "counter", "mosaic", "raises"], 0.3)
    return Dataset(kind, length, name, draws, traits, labels)


def _loader(rng, dataset, is_plain):
    order = "sequential" if dataset.kind == "Stream" else rng.choice(ORDERS)
    batch_size = rng.choice([None, 2, 3, 4, LARGEST_BATCH])
    workers = rng.choice([0, 0, 1, 2, 2, 3])
    takes_seed = order in ("random", "replacement", "weighted", "subset")
    initializers = [None] if is_plain else [None, None, "seeds numpy", "edits dataset"]
    return Loader(
        dataset,
        order,
        batch_size,
        drop_last=batch_size is not None and rng.random() < 0.25,
        workers=workers,
        persistent=workers > 0 and rng.random() < 0.5,
        prefetch=rng.choice([None, None, 1, 3]) if workers else None,
        generator=rng.choice([None, None, 7]),
        sampler_seed=rng.choice([None, 7]) if takes_seed else None,
        worker_init=rng.choice(initializers),
        collate_draws=not is_plain and rng.random() < 0.25,
    )


def _with_tiny_batches(rng, loader):
    """Potluck reads further ahead for a fast loop, which a worker that lives on must not show."""
    draws = (rng.choice([*GLOBAL_DRAWS, *HELD_DRAWS]),)
    dataset = replace(loader.dataset, length=2000, draws=draws, traits=("counter",), labels=None)
    workers, persistent = rng.choice([1, 2]), rng.random() < 0.8
    options = {"workers": workers, "persistent": persistent, "prefetch": None}
    return replace(loader, dataset=dataset, batch_size=2, collate_draws=False, **options)


class _Writer:
    """Writes only steps whose outcome under torch does not depend on timing."""

    def __init__(self, rng, loaders):
        self.rng, self.loaders, self.steps = rng, loaders, []
        self.drawing = {"drawing": True} if rng.random() < 0.5 else {}
        self.sets_epochs = rng.random() < 0.6
        # Persistent workers go on with their tasks after their pass has been abandoned.
        self.prefetching = set()
        if rng.random() < 0.8:
            self.add(rng.choice(["seed", "manual_seed"]), rng.randrange(100))

    def add(self, action, *arguments, **options):
        self.steps.append(Step(action, *arguments, **options))

    def passes(self):
        shapes = [self.whole, self.abandoned, self.zipped, self.nested, self.unread, self.edited]
        for epoch in range(self.rng.choice([2, 2, 3])):
            if epoch:
                self.between_passes(epoch)
            self.rng.choice(shapes)(0, len(self.loaders) - 1)
        return self.finish()

    def long_passes(self):
        for batches in (self.rng.randrange(300, 400), 12):
            self.begin("a", 0)
            self.read("a", batches=batches)
            self.add("drop", "a")
        return self.finish()

    def finish(self):
        self.add("draw")
        for number, loader in enumerate(self.loaders):
            if loader.generator is not None:
                self.add("draw_from_generator_of", number)
        return self.steps

    def between_passes(self, epoch):
        for number, loader in enumerate(self.loaders):
            if loader.order == "shard" and self.sets_epochs:
                self.add("set_epoch", number, epoch)
            if loader.batch_size and loader.order != "lazy batches" and self.rng.random() < 0.3:
                self.add("set_batch_size", number, self.rng.choice([1, 5]))
        if any(it.dataset.labels for it in self.loaders) and not self.prefetching:
            self.add("rewrite_labels")
        for step in _some(self.rng, [Step("edit_datasets"), Step("seed", 1), Step("draw")], 0.3):
            self.steps.append(step)
        # A DistributedSampler asserts that its dataset keeps its length.
        if self.rng.random() < 0.15 and all(it.order != "shard" for it in self.loaders):
            self.add("lengthen_datasets", 5)

    def begin(self, name, loader):
        self.add("iter", name, loader)
        if self.loaders[loader].persistent:
            self.prefetching.add(loader)
        if self.rng.random() < 0.3:
            choices = [Step("manual_seed", 2), Step("draw"), Step("edit_datasets")]
            self.steps.append(self.rng.choice(choices))

    def read(self, *names, **options):
        self.add("read", *names, **options, **self.drawing)

    def read_to_end(self, name, loader):
        self.read(name)
        self.add("drop", name)
        self.prefetching.discard(loader)

    def may_abandon(self, *numbers, after):
        """How many tasks torch sends depends on timing once a worker's stream has ended."""
        for loader in (self.loaders[number] for number in numbers):
            if loader.dataset.kind == "Stream" and loader.persistent:
                shortest = loader.dataset.length // loader.workers // LARGEST_BATCH
                asked = -(-after // loader.workers) + (loader.prefetch or 2)
                if shortest < asked or "raises" in loader.dataset.traits:
                    return False
        return True

    def whole(self, loader, _=None, name="a"):
        self.begin(name, loader)
        self.read_to_end(name, loader)

    def abandoned(self, loader, _):
        batches = self.rng.randint(1, 4)
        if not self.may_abandon(loader, after=batches):
            return self.whole(loader)
        self.begin("a", loader)
        self.read("a", batches=batches)
        self.add("drop", "a")

    def zipped(self, loader, other):
        is_safe = self.may_abandon(loader, other, after=10**6)
        if not is_safe and not self.may_abandon(loader, other, after=4):
            return self.whole(other)
        for name, number in (("a", loader), ("b", other)):
            if self.rng.random() < 0.5:
                self.add("manual_seed", 3)
            self.begin(name, number)
        self.read("a", "b", **({} if is_safe else {"batches": 2}))
        self.add("drop", "a", "b")

    def nested(self, loader, other):
        if loader == other and not self.may_abandon(loader, after=2):
            return self.whole(loader)
        self.begin("a", loader)
        self.read("a", batches=2)
        self.whole(other, name="b")
        self.read_to_end("a", loader)

    def unread(self, loader, other):
        if not self.may_abandon(other, after=0):
            return self.whole(loader)
        self.begin("b", other)
        self.whole(loader)
        self.add("drop", "b")

    def edited(self, loader, _):
        self.begin("a", loader)
        for _ in range(2):
            self.read("a", batches=self.rng.randint(1, 2))
            self.add("edit_datasets")
        self.read_to_end("a", loader)
