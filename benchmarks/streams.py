"""Four jobs that read one WebDataset over HTTP, with a DataLoader each or sharing the stream.

    python benchmarks/streams.py [--shards 48] [--turns 3]

A turn is one epoch of each loader, timed from before the loaders are built until the last job has
ended. The native image code is off, so the gain is that of sharing alone. WebDataset needs `curl`.

The server counts requests, also those that are dropped halfway. Before a job shares, it makes the
first rows of each worker's stream itself, so every job fetches the shards that those rows need.
The last column is the mean over all the other shards.
"""

import argparse
import contextlib
import http.server
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import webdataset
from image_peers import BATCH
from sweeps import in_processes
from torchvision import datasets

import potluck
from images import CLASSIC, comparison
from potluck._commands.demo.display import table
from potluck._commands.demo.photos import cut_jpegs

JOBS, WORKERS, SHARD_ROWS, JPEGS, SHUFFLED_ROWS = 4, 2, 256, 512, 200
# This is the most that a job makes of each worker's stream in order to compare it.
COMPARED_ROWS = 64
_FORK = multiprocessing.get_context("fork")


def write_shards(folder, count):
    """The JPEGs recur under other keys, since a repeat costs a loader as much as a new one."""
    list(cut_jpegs(folder / "images", JPEGS))
    samples = enumerate(itertools.cycle(datasets.ImageFolder(folder / "images").samples))
    for shard in range(count):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for key, (path, label) in itertools.islice(samples, SHARD_ROWS):
                writer.write({"__key__": str(key), "jpg": Path(path).read_bytes(), "cls": label})


@contextlib.contextmanager
def serving(folder, count):
    """Yields the shards' URLs, and a function that gives their requests since its last call."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def do_GET(self):
            with requests.get_lock():
                requests[int(Path(self.path).stem)] += 1
            # A job that has compared its first rows hangs up.
            with contextlib.suppress(ConnectionError):
                super().do_GET()

        def copyfile(self, source, _):
            # The server is on the jobs' cores, so it should take as little of them as it can.
            self.connection.sendfile(source)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        # With the default of five, one of the workers that start together could wait a second.
        request_queue_size = 64

    def take_counts():
        with requests.get_lock():
            counts, requests[:] = np.array(requests[:]), [0] * count
        return counts

    requests = _FORK.Array("i", count)
    # It has a process of its own, so that the jobs are not forked from one with threads.
    with Server(("127.0.0.1", 0), Handler) as server:
        process = _FORK.Process(target=server.serve_forever, daemon=True)
        process.start()
    try:
        yield [f"http://127.0.0.1:{server.server_port}/{n}.tar" for n in range(count)], take_counts
    finally:
        process.kill()
        process.join()


def stream(urls):
    """Without these seeds WebDataset shuffles by the clock, and no two jobs have one stream."""
    shards = webdataset.WebDataset(urls, shardshuffle=len(urls), seed=0)
    samples = shards.shuffle(SHUFFLED_ROWS, seed=0).decode("pil")
    return samples.to_tuple("jpg", "cls").map_tuple(CLASSIC, int)


def read_starts(urls):
    """Reads, under torch, as much of each worker's stream as a job compares."""
    starts = stream(urls).slice(COMPARED_ROWS)
    for _ in torch.utils.data.DataLoader(starts, BATCH, num_workers=WORKERS):
        pass


class Report(NamedTuple):
    began: float
    ended: float
    rows: int
    checksum: int
    hits: int


def epoch(make_loader, urls, seed, **options):
    def job(_, barrier):
        torch.manual_seed(seed)
        barrier.wait()
        began, rows, checksum = time.monotonic(), 0, 0
        loader = make_loader(stream(urls), BATCH, num_workers=WORKERS, **options)
        for images, labels in loader:
            rows += len(labels)
            # A batch in shared memory is not mapped until it is read, so each page gives a value.
            for values in (images.view(-1)[::1024], labels):
                checksum = zlib.crc32(values.numpy().tobytes(), checksum)
        ended, hits = time.monotonic(), 0
        if isinstance(loader, potluck.DataLoader):
            hits = loader.stats().hits
            loader.close()
        return Report(began, ended, rows, checksum, hits)

    return in_processes(job, JOBS)


def measure(urls, take_counts, turns):
    read_starts(urls)
    is_start = take_counts() > 0
    rates, counts, hits = ({"Potluck": [], "DataLoader": []} for _ in range(3))
    for turn in range(turns):
        outcomes = set()
        for name, make_loader, options in [
            # Each turn has a feed of its own, so that it finds no rows of the one before.
            ("Potluck", potluck.DataLoader, {"share": f"streams-{turn}"}),
            ("DataLoader", torch.utils.data.DataLoader, {}),
        ]:
            reports = epoch(make_loader, urls, turn, **options)
            seconds = max(it.ended for it in reports) - min(it.began for it in reports)
            rows = sum(it.rows for it in reports)
            rates[name].append(rows / seconds)
            hits[name].append(sum(it.hits for it in reports) / rows)
            counts[name].append(take_counts())
            outcomes |= {(it.rows, it.checksum) for it in reports}
        if [rows for rows, _ in outcomes] != [len(urls) * SHARD_ROWS]:
            sys.exit(f"The jobs did not get the same whole epoch. Rows and checksums: {outcomes}")

    print(comparison(f"{JOBS} jobs, {len(urls) * SHARD_ROWS:,} samples", rates))
    starts, others = f"the {is_start.sum()} at the starts", f"the other {(~is_start).sum()}"
    lines = [("fetches of a shard in an epoch", "all shards", starts, others)]
    for name, own in counts.items():
        means = ([turn[part].mean() for turn in own] for part in (..., is_start, ~is_start))
        lines.append((name, *(f"{statistics.median(each):.2f}" for each in means)))
    print(table(lines))
    shared, ideal = statistics.median(hits["Potluck"]), 1 - 1 / JOBS
    print(f"{shared:.0%} of Potluck's samples came from another job, and the ideal is {ideal:.0%}.")
    print("Every job's batches had the checksum of DataLoader's.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shards", type=int, default=48, help=f"each of {SHARD_ROWS} samples")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.shards < 2 * WORKERS or arguments.turns < 1:
        parser.error(f"it takes at least {2 * WORKERS} shards and one turn")
    torch.set_num_threads(1)
    # A proxy or WebDataset's cache of shards would stand between the jobs and the server.
    os.environ |= {"POTLUCK_NATIVE": "0", "no_proxy": "127.0.0.1"}
    os.environ.pop("WDS_CACHE", None)
    with tempfile.TemporaryDirectory() as scratch:
        write_shards(Path(scratch), arguments.shards)
        with serving(scratch, arguments.shards) as (urls, take_counts):
            measure(urls, take_counts, arguments.turns)


if __name__ == "__main__":
    main()
