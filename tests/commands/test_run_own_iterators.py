"""Loader classes that keep one endless iterator, as those of YOLOv5, Ultralytics and timm do."""

import random

import psutil
import pytest
import torch
from as_run import under_run
from torch.utils import data

from forked import noted, one_after_another, together
from harness import is_live, wait_until

ROWS = 120


class Drawing(data.Dataset):
    offset = 0

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return index + self.offset, random.getrandbits(62)


class Forever:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class Endless(data.DataLoader):
    """It takes its iterator from `_get_iterator`, when it is first read."""

    iterator = None

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        name = "sampler" if self.batch_sampler is None else "batch_sampler"
        self.steps = len(getattr(self, name))
        object.__setattr__(self, name, Forever(getattr(self, name)))

    def new_iterator(self):
        return self._get_iterator()

    def __iter__(self):
        if self.iterator is None:
            self.iterator = self.new_iterator()
        return (next(self.iterator) for _ in range(self.steps))

    def close(self):
        if hasattr(self.iterator, "_workers"):
            for worker in self.iterator._workers:
                worker.is_alive()
            self.iterator._shutdown_workers()

    def reset(self):
        self.close()
        self.iterator = None


class FromSuper(Endless):
    def new_iterator(self):
        return data.DataLoader.__iter__(self)


class Eager(FromSuper):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.iterator = self.new_iterator()

    def reset(self):
        self.iterator = self._get_iterator()


class ByProperty(FromSuper):
    """torch's iterator reads this property, and the sampler's own attribute stays as it was."""

    def __init__(self, *arguments, **options):
        data.DataLoader.__init__(self, *arguments, **options)
        self.steps = len(super()._index_sampler)

    @property
    def _index_sampler(self):
        return Forever(super()._index_sampler)


def epoch(loader):
    columns = ([torch.as_tensor(it).view(-1).tolist() for it in batch] for batch in loader)
    return [pair for indices, copies in columns for pair in zip(indices, copies, strict=True)]


def shuffling(kind, batch_size=8, workers=2):
    generator = torch.Generator().manual_seed(3)
    options = {"num_workers": workers, "generator": generator}
    return kind(Drawing(), batch_size, True, **options)


@pytest.mark.parametrize("kind", [Endless, FromSuper, Eager, ByProperty])
@pytest.mark.parametrize(("batch_size", "workers"), [(7, 2), (None, 1), (7, 0)])
def test_they_are_served_and_give_torchs_batches(kind, batch_size, workers):
    def job(*_):
        loader = shuffling(kind, batch_size, workers)
        epochs = [epoch(loader), epoch(loader)]
        loader.dataset.offset = 1000
        epochs.append(epoch(loader))
        loader.reset()
        return [*epochs, epoch(loader)], type(loader.iterator).__module__

    [(expected, _)], [(seen, module)] = together(job, 1), under_run(job)
    assert seen == expected and module.startswith("potluck.")


def test_closing_one_ends_its_workers_and_leaves_one_without_workers_readable():
    def job(*_):
        loader, inline = shuffling(Endless), shuffling(Endless, workers=0)
        epoch(loader), epoch(inline)
        workers = psutil.Process().children()
        loader.close(), inline.close()
        wait_until(lambda: not any(map(is_live, workers)))
        return len(workers), len(epoch(inline))

    assert under_run(job) == [(2, ROWS)]


@pytest.mark.parametrize("kind", [Endless, Eager])
def test_they_share_before_and_after_a_reset(kind):
    def job(number, meet):
        loader, epochs = shuffling(kind), []
        for offset in 0, 0, 1000:
            if offset:
                loader.dataset.offset = offset
                loader.reset()
            for _ in one_after_another(number, meet):
                with noted():
                    epochs.append(epoch(loader))
            assert sorted(index - offset for index, _ in epochs[-1]) == list(range(ROWS))
        return epochs

    first, second = under_run(job, 2, share="s")
    assert first == second and set(first[0]).isdisjoint(first[1])
