"""What the tests of advice share. Each provokes a message, does what it says, and sees the gain."""

import logging
import random
import warnings

from torch.utils import data

from forked import in_step, together
from potluck import DataLoader
from samples import Samples

# A job that is admitted late makes some samples itself, and a few hits may come by chance.
MANY_HITS = 50
ANY = 'pass order="any" and no seed= (or use `potluck run --order any`)'
VOUCH = "vouch for that with fingerprint= or `potluck run --fingerprint`"


class Told(logging.Handler):
    """Collects Potluck's warnings and log lines. `text` has them all, once the block has ended."""

    def __enter__(self):
        self._lines, self._catcher = [], warnings.catch_warnings(record=True)
        self._caught = self._catcher.__enter__()
        warnings.simplefilter("always")
        logging.getLogger("potluck").addHandler(self)
        return self

    def emit(self, record):
        self._lines.append(record.getMessage())

    def __exit__(self, *error):
        logging.getLogger("potluck").removeHandler(self)
        self._catcher.__exit__(*error)
        self.text = "\n".join([*self._lines, *(str(it.message) for it in self._caught)])


class Buckets(data.Sampler):
    """Shuffles batches of neighbouring indices, as a sampler that groups by length does."""

    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        starts = random.Random(self.seed).sample(range(0, 200, 8), 25)
        return (list(range(start, start + 8)) for start in starts)

    def __len__(self):
        return 25


def loader(dataset=None, **options):
    """A shared loader, which shuffles unless it is given a sampler."""
    defaults = {"num_workers": 1, "share": "s"}
    if "batch_sampler" not in options:
        defaults |= {"batch_size": 8, "shuffle": "sampler" not in options}
    return DataLoader(Samples() if dataset is None else dataset, **defaults | options)


def sweep(make_loader, passes=2):
    """Two jobs read side by side. Returns their hits, and all that they were told."""

    def job(number, meet):
        with Told() as told, make_loader(number) as made:
            for _ in range(passes):
                in_step(made, meet)
            hits = made.stats().hits
        return hits, told.text

    hits, texts = zip(*together(job), strict=True)
    return sum(hits), "\n".join(texts)
