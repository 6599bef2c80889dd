"""Carries out one rank's steps, and notes all that the training loop sees."""

import itertools
import re
from typing import Any, NamedTuple

import numpy as np
import torch
from script_arguments import arguments_for, seed_everything
from script_datasets import GLOBAL_DRAWS, KINDS


class Seen(NamedTuple):
    """`source` is a loader and the number of its pass, or None for the trainer's own draws."""

    step: int
    source: tuple[int, int] | None
    value: Any
    edits: int


def _plain(value):
    """Tensors become lists, since a pickled tensor needs its sender to stay alive."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return value


class Interpreter:
    def __init__(self, job, rank, make_loader, label_file, meet):
        self.job, self.rank, self.label_file, self.meet = job, rank, label_file, meet
        specs = dict.fromkeys(loader.dataset for loader in job.loaders)
        self.datasets = {spec: KINDS[spec.kind](spec, label_file) for spec in specs}
        self.loaders = [
            make_loader(**arguments_for(spec, self.datasets[spec.dataset], rank, job.ranks))
            for spec in job.loaders
        ]
        self.passes = [itertools.count() for _ in job.loaders]
        self.iterators, self.seen, self.step, self.edits = {}, [], 0, 0

    def run(self):
        for step in self.job.steps:
            getattr(self, step.action)(*step.arguments, **step.options)
            self.step += 1
        return self.seen

    def _note(self, source, value):
        self.seen.append(Seen(self.step, source, _plain(value), self.edits))

    def seed(self, seed, plus_rank=False):
        seed_everything(seed + plus_rank * self.rank)

    def manual_seed(self, seed):
        torch.manual_seed(seed)

    def draw(self):
        self._note(None, {name: draw() for name, draw in GLOBAL_DRAWS.items()})

    def draw_from_generator_of(self, loader):
        own = self.loaders[loader].generator
        self._note(None, {"generator": torch.rand(2, generator=own)})

    def iter(self, name, loader):
        self.iterators[name] = (loader, next(self.passes[loader])), iter(self.loaders[loader])

    def read(self, *names, batches=None, drawing=False):
        """Like a loop over `zip`, this stops as soon as one of the iterators ends."""
        for _ in itertools.islice(itertools.count(), batches):
            for source, iterator in map(self.iterators.get, names):
                try:
                    self._note(source, next(iterator))
                except StopIteration:
                    return
                except ValueError as error:
                    if not (damage := re.search(r"sample \d+ is damaged", str(error))):
                        raise
                    self._note(source, {"error": damage[0]})
            if drawing:
                self.draw()

    def drop(self, *names):
        for name in names:
            del self.iterators[name]

    def set_epoch(self, loader, epoch):
        self.loaders[loader].sampler.set_epoch(epoch)

    def set_batch_size(self, loader, size):
        self.loaders[loader].batch_sampler.batch_size = size

    def edit_datasets(self):
        self.edits += 1
        for dataset in self.datasets.values():
            dataset.level += 1

    def lengthen_datasets(self, by):
        for dataset in self.datasets.values():
            dataset.length += by

    def rewrite_labels(self):
        if self.rank == 0:
            draft = self.label_file.with_suffix(".new")
            draft.write_text(str(int(self.label_file.read_text()) + 1))
            draft.replace(self.label_file)
