"""A script that knows nothing of Potluck. It reports what each kind of loader gave it."""

import copy
import itertools
import logging
import pickle

import accelerate
import torch
from torch.utils import data
from torch.utils.data.dataloader import DataLoader

from jobs.common import BATCH, SAMPLES, Numbers, Stream, job, noting_warnings, pairs


class Doubling(DataLoader):
    def __init__(self, length):
        super().__init__(Numbers(length), BATCH, shuffle=True, num_workers=1)

    def __iter__(self):
        for batch in super().__iter__():
            yield {**batch, "index": batch["index"] * 2}


class Repeating:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        while True:
            yield from self.batches


class KeepsItsIterator(DataLoader):
    """timm and Ultralytics keep their workers alive in this way."""

    def __init__(self):
        super().__init__(Numbers(), BATCH, num_workers=1)
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self.iterator = super().__iter__()

    def __iter__(self):
        return itertools.islice(self.iterator, SAMPLES // BATCH)


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return ({**batch, "index": batch["index"] + 1} for batch in super()._get_iterator())


class NeverCallsSuper(DataLoader):
    def __iter__(self):
        return self._get_iterator()


class MakesItsOwn(DataLoader):
    def _get_iterator(self):
        return data.dataloader._SingleProcessDataLoaderIter(self)


def seeded():
    return torch.Generator().manual_seed(5)


def with_empty_batches(samples):
    return {"index": torch.tensor([]), "copy": torch.tensor([])}


def loaders():
    plain = data.DataLoader(Numbers(), BATCH, shuffle=True, num_workers=1)
    yield "shuffled", plain
    yield "pickled", pickle.loads(pickle.dumps(plain))
    yield "copied", copy.deepcopy(plain)
    plain.collate_fn = with_empty_batches
    yield "changed", plain
    yield "subclass", Doubling(SAMPLES)
    yield "no workers", DataLoader(Numbers(), BATCH, shuffle=True)
    yield "generator", DataLoader(Numbers(), BATCH, True, num_workers=1, generator=seeded())
    sampler = data.RandomSampler(Numbers(), generator=seeded())
    yield "sampler's generator", DataLoader(Numbers(), BATCH, sampler=sampler, num_workers=1)
    yield "sequential", DataLoader(Numbers(), BATCH, num_workers=1)
    yield "unbatched", DataLoader(Numbers(), None, collate_fn=lambda s: data.default_collate([s]))
    yield "stream", DataLoader(Stream(), BATCH)
    yield "endless", KeepsItsIterator()
    yield "own iterator", OwnIterator(Numbers(), BATCH)
    yield "never calls super", NeverCallsSuper(Numbers(), BATCH)
    yield "makes its own", MakesItsOwn(Numbers(), BATCH)
    yield "refused", DataLoader(data.datapipes.iter.IterableWrapper(list(Stream())), BATCH)
    unseeded, prepared = accelerate.Accelerator(cpu=True).prepare(
        *(DataLoader(Numbers(), BATCH, True, num_workers=1) for _ in range(2))
    )
    yield "accelerate unseeded", unseeded
    torch.manual_seed(5)
    yield "seeded", DataLoader(Numbers(), BATCH, shuffle=True, num_workers=1)
    torch.manual_seed(5)
    yield "accelerate", prepared
    torch.manual_seed(5)
    yield "accelerate resumed", accelerate.skip_first_batches(prepared, 2)


class Lines(logging.Handler):
    def emit(self, record):
        lines.append(record.getMessage())


if __name__ == "__main__":
    lines = []
    logging.getLogger("potluck").addHandler(Lines())
    with job() as (_, report):
        for name, loader in loaders():
            report[name] = entry = {}
            with noting_warnings(entry, "warnings"):
                entry["passes"] = [[p for batch in loader for p in pairs(batch)] for _ in range(2)]
            entry["log"] = [line for line in lines if line.startswith("the ")]
            lines.clear()
