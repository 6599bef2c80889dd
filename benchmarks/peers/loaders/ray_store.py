"""Ray's object store: actors prepare each batch once, and all trainers map it, read-only."""

import collections
import itertools
import math
import os
import random

import numpy as np
import ray

from .. import datasets
from ..job import BATCH, CORES, MIB, PEER_CACHE, READY_SHAPES

TRAINERS_HOLD_DATA = False
_NAMESPACE = "bench"


@ray.remote(num_cpus=0)
class _Maker:
    def __init__(self, job):
        self._dataset, self._is_ready_made = datasets.build(job), job.is_ready_made

    def batch(self):
        if self._is_ready_made:
            return self._dataset[0]
        indices = random.sample(range(len(self._dataset)), BATCH)
        images, labels = zip(*(self._dataset[index] for index in indices), strict=True)
        return np.stack(images), np.array(labels)


@ray.remote(num_cpus=0)
class _Feed:
    """Keeps the newest chunks of references. A trainer that falls behind them skips ahead."""

    def __init__(self, job):
        self._makers = itertools.cycle([_Maker.remote(job) for _ in range(job.setting)])
        # Small batches are asked for many at a time, to spare calls.
        self._chunk_length = 32 if job.data == "small" else job.setting
        batch_bytes = math.prod(READY_SHAPES.get(job.data, READY_SHAPES["large"]))
        kept = min(16, max(4, PEER_CACHE // (batch_bytes * self._chunk_length)))
        self._chunks = collections.deque(maxlen=kept if job.trainers > 1 else 1)
        self._end = 0

    def chunk(self, position):
        if position == self._end:
            makers = itertools.islice(self._makers, self._chunk_length)
            self._chunks.append([maker.batch.remote() for maker in makers])
            self._end += 1
        position = max(position, self._end - len(self._chunks))
        return position + 1, self._chunks[position - self._end]


def _keep_local(job):
    """Without this file in its home, Ray asks cloud metadata addresses who its provider is."""
    os.environ |= {"HOME": str(job.scratch), "RAY_USAGE_STATS_ENABLED": "0"}
    return job.scratch / "ray_bootstrap_config.yaml"


def serve(job, announce):
    _keep_local(job).write_text("max_workers: 0\nprovider:\n  type: local\n")
    context = ray.init(
        address="local",
        num_cpus=CORES,
        namespace=_NAMESPACE,
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=max(1024, 128 * CORES) * MIB,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(job.scratch),
    )
    feed = _Feed.options(name="feed").remote(job)
    (job.scratch / "address").write_text(context.address_info["gcs_address"])
    announce()
    return feed


def open_loader(job, _dataset, _number):
    _keep_local(job)
    address = (job.scratch / "address").read_text()
    ray.init(address, namespace=_NAMESPACE, log_to_driver=False, _node_ip_address="127.0.0.1")
    feed = ray.get_actor("feed")
    coming = feed.chunk.remote(0)
    while True:
        position, references = ray.get(coming)
        coming = feed.chunk.remote(position)
        yield from ray.get(references) if job.data == "small" else map(ray.get, references)
