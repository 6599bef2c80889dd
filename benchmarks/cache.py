"""`potluck.cache` beside no cache, MONAI's `PersistentDataset`, joblib's `Memory` and diskcache.

    python benchmarks/cache.py [decodes] [validation] [tables] [volumes] [hit]

The contenders of each figure take turns, and a ratio is the median of the turns' own ratios.
Every cache is read from the page cache.
"""

import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import diskcache
import joblib
import numpy as np
import pandas as pd
import torch
from torchvision import datasets, transforms

import potluck
from parts import chosen
from potluck._commands.demo.display import table
from potluck._commands.demo.photos import cut_jpegs

TURNS = 3
# An epoch takes a second or two, and single ones differ by a tenth.
VALIDATION_TURNS = 11
WORKERS = 2
SAMPLES = 20_000
IMAGES = 2048
ROWS, ROWS_READ = 100_000, 10_000
VOLUMES = 12
HITS = 200


def ratio(ours, theirs):
    return statistics.median(b / a for a, b in zip(ours, theirs, strict=True))


def timed(action, clock=time.perf_counter):
    began = clock()
    action()
    return clock() - began


def read_all(loader):
    for _ in loader:
        pass


class Augmented:
    def __init__(self, decode, strength):
        self.decode, self.strength = decode, strength

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.decode(index) * np.float32(1 + self.strength * np.random.rand())


def sweep_trial(strength, tally, wrap):
    def decode(index):
        with open(tally, "ab", buffering=0) as file:
            file.write(b".")
        return np.sin(np.arange(40_000, dtype=np.float32) + index)[:500]

    # Trials of a sweep usually share a seed, and so ask for each sample at the same moment.
    order = torch.Generator().manual_seed(0)
    dataset = Augmented(wrap(decode), strength)
    read_all(torch.utils.data.DataLoader(dataset, 64, shuffle=True, generator=order))


def decodes(scratch):
    """Each trial is a process that reads one shuffled epoch."""
    fork = multiprocessing.get_context("fork")
    contenders = {
        "Potluck": lambda folder: potluck.cache(directory=folder),
        "diskcache": lambda folder: lambda decode: diskcache.Cache(folder).memoize()(decode),
    }
    for work, trials, at_once in [("five trials in sequence", 5, 1), ("four at once", 4, 4)]:
        counts = {}
        for name, make_wrap in contenders.items():
            folder = Path(tempfile.mkdtemp(dir=scratch))
            arguments = folder / "tally", make_wrap(folder / "cache")
            jobs = [fork.Process(target=sweep_trial, args=(n, *arguments)) for n in range(trials)]
            for first in range(0, trials, at_once):
                for job in jobs[first : first + at_once]:
                    job.start()
                for job in jobs[first : first + at_once]:
                    job.join()
                    assert job.exitcode == 0
            counts[name] = (folder / "tally").stat().st_size / SAMPLES
        ours = counts["Potluck"]
        peer = f"diskcache {counts['diskcache']:.3f}, no cache {trials}"
        yield f"{work}: decodes a sample", f"{ours:.3f}", peer, "", "at most 1.05", ours <= 1.05


def validation(scratch):
    """torchvision's validation recipe on JPEGs. The second epoch includes the 64 rechecks."""
    list(cut_jpegs(scratch / "images", IMAGES))
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    recipe = transforms.Compose([*steps, transforms.Normalize([0.45] * 3, [0.23] * 3)])
    images = datasets.ImageFolder(scratch / "images", recipe)
    options = {"batch_size": 64, "num_workers": WORKERS}
    stock, uncached, cold, second, later = [], [], [], [], []
    for _ in range(VALIDATION_TURNS):
        stock.append(timed(lambda: read_all(torch.utils.data.DataLoader(images, **options))))
        with potluck.DataLoader(images, **options) as loader:
            uncached.append(timed(lambda: read_all(loader)))
        with (
            tempfile.TemporaryDirectory(dir=scratch) as folder,
            potluck.DataLoader(potluck.cache(images, directory=folder), **options) as loader,
        ):
            for seconds in (cold, second, later):
                seconds.append(timed(lambda: read_all(loader)))

    def rate(seconds):
        return f"{IMAGES / statistics.median(seconds):,.0f}"

    for work, ours in [("the second", second), ("a later", later)]:
        gain, peer = ratio(ours, stock), f"DataLoader {rate(stock)}"
        yield (
            f"{work} validation epoch, images/s",
            rate(ours),
            peer,
            f"{gain:.2f}",
            "10",
            gain >= 10,
        )
    share, peer = ratio(cold, uncached), f"no cache {rate(uncached)}"
    yield "the cold epoch, images/s", rate(cold), peer, f"{share:.2f}", "0.75", share >= 0.75


def tables(scratch):
    """First calls of a millisecond, by a function that holds a table which must be checked."""
    rows = [(f"{index}.wav", index % 10) for index in range(ROWS)]
    for name, held in [("a list", rows), ("a data frame", pd.DataFrame(rows))]:

        def spectrum(index, held=held):
            return abs(np.fft.rfft(np.sin(np.arange(40_000) * index / len(held))))[:500]

        def seconds_of(function):
            return timed(lambda: [function(index) for index in range(ROWS_READ)])

        uncached, cold = [], []
        for _ in range(TURNS):
            uncached.append(seconds_of(spectrum))
            cold.append(
                seconds_of(potluck.cache(spectrum, directory=tempfile.mkdtemp(dir=scratch)))
            )
        ours, peer = (f"{1e6 * statistics.median(it) / ROWS_READ:,.0f}" for it in (cold, uncached))
        work = f"a miss beside {name} of {ROWS:,} rows, µs"
        yield work, ours, f"no cache {peer}", f"{ratio(cold, uncached):.2f}", "", None


def volumes(scratch):
    """Volumes that are loaded, resampled to 128 by 128 by 96, and scaled."""
    # MONAI 1.6 decorates a class with this at import, and torch 2.16 no longer has it.
    vars(torch.jit).setdefault("interface", lambda cls: cls)
    import monai
    import nibabel

    rows, draw = [], np.random.default_rng(0)
    for number in range(VOLUMES):
        rows.append({"image": str(scratch / f"{number}.nii.gz")})
        voxels = draw.integers(0, 64, (160, 160, 120), np.int16)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), rows[-1]["image"])
    recipe = monai.transforms.Compose(
        [
            monai.transforms.LoadImaged("image", ensure_channel_first=True),
            monai.transforms.Resized("image", (128, 128, 96), mode="trilinear"),
            monai.transforms.ScaleIntensityd("image"),
        ]
    )
    ours = potluck.cache(monai.data.Dataset(rows, recipe), directory=scratch / "potluck")
    peer = monai.data.PersistentDataset(rows, recipe, scratch / "monai")
    (ours_us, peer_us), (gain,) = per_hit([ours.__getitem__, peer.__getitem__], VOLUMES, 96)
    yield (
        "a volume, CPU µs",
        ours_us,
        f"PersistentDataset {peer_us}",
        f"{gain:.2f}",
        "1.5",
        gain >= 1.5,
    )


def hit(scratch):
    """A float32 spectrogram, by its index. Only Potluck checks the code, and a checksum."""
    for columns in (400, 3000):

        def spectrogram(index, columns=columns):
            return np.full((80, columns), index, np.float32)

        folder = scratch / str(columns)
        contenders = [
            potluck.cache(spectrogram, directory=folder / "potluck"),
            joblib.Memory(folder / "joblib", verbose=0).cache(spectrogram),
            diskcache.Cache(folder / "diskcache").memoize()(spectrogram),
        ]
        (ours, *peers), gains = per_hit(contenders, HITS, 10 * HITS)
        for name, peer, gain, goal in zip(
            ["joblib", "diskcache"], peers, gains, [2, 0.8], strict=True
        ):
            work = f"one hit of 80 by {columns}, CPU µs"
            yield work, ours, f"{name} {peer}", f"{gain:.2f}", str(goal), gain >= goal


def per_hit(contenders, keys, calls):
    """Each contender's CPU time for a hit, and the first one's speed over each other's."""

    def read(get, count):
        for key in itertools.islice(itertools.cycle(range(keys)), count):
            get(key)

    for get in contenders:
        # This fills the cache, and uses up the first rechecks.
        read(get, keys + 64)
    seconds = [[] for _ in contenders]
    for _ in range(3 * TURNS):
        for get, own in zip(contenders, seconds, strict=True):
            own.append(timed(lambda get=get: read(get, calls), time.process_time))
    costs = [f"{1e6 * statistics.median(own) / calls:,.0f}" for own in seconds]
    return costs, [ratio(seconds[0], theirs) for theirs in seconds[1:]]


def main():
    parts = chosen(__doc__, decodes, validation, tables, volumes, hit)
    torch.set_num_threads(1)
    os.environ.pop("POTLUCK_CACHE_LIMIT", None)
    rows = [("work", "Potluck", "peer", "speed over the peer", "goal", "")]
    for part in parts:
        with tempfile.TemporaryDirectory() as scratch:
            for *cells, is_met in part(Path(scratch)):
                rows.append((*cells, {True: "met", False: "**missed**", None: ""}[is_met]))
    print(table(rows))


if __name__ == "__main__":
    main()
