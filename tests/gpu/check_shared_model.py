"""Checks SharedModel on a CUDA device. Needs torch and timm, and no network.

    python tests/gpu/check_shared_model.py

Like many training scripts it has no `__main__` guard, and it initialises CUDA before anything else.
"""

import asyncio
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import timm
import torch

import potluck
from potluck.batching import SharedModel

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cuda"
ROWS, SIDE = (2048, 224) if DEVICE == "cuda" else (512, 32)

directory = tempfile.TemporaryDirectory()
os.environ["POTLUCK_DIR"] = directory.name
torch.zeros(1, device=DEVICE)


def load_encoder():
    torch.manual_seed(0)
    network = timm.create_model("resnet18", num_classes=0).eval().to(DEVICE)
    return lambda images: network(images.to(DEVICE) / 255)


def load_table():
    table = torch.arange(10.0, device=DEVICE).bfloat16()
    return lambda indices: table[indices.to(DEVICE)]


def image(index):
    generator = torch.Generator().manual_seed(index)
    pixels = torch.randint(128, (3, SIDE, SIDE), dtype=torch.uint8, generator=generator)
    return pixels + index % 128


def assert_matches(features, indices):
    # TF32 convolutions round differently at each batch size.
    torch.testing.assert_close(features, expected[indices], rtol=2e-2, atol=2e-3)


class Features:
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.model(image(index)[None])[0], index


def one_pass(loader):
    began, seen = time.monotonic(), []
    for features, indices in loader:
        assert_matches(features, indices)
        seen += indices.tolist()
    assert sorted(seen) == list(range(ROWS))
    return f"{ROWS / (time.monotonic() - began):,.0f} rows/s"


def cuda_input_is_split_and_padded():
    assert_matches(encoder(images[:50].to(DEVICE)), slice(50))
    assert encoder.stats()["padding_rows"] > 0


def forked_torch_workers():
    return one_pass(torch.utils.data.DataLoader(Features(encoder), 32, num_workers=8))


def two_trainers_in_a_shared_feed():
    # The loaders of one process are one job, which never gets a row twice. The jobs are forked,
    # because a spawned one would run this script again, so they must keep away from CUDA.
    def job(number):
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(number)
        arguments = {"batch_size": 32, "shuffle": True, "num_workers": 4, "share": "check"}
        try:
            with potluck.DataLoader(Features(encoder), **arguments) as loader:
                one_pass(in_step(loader))
        except BaseException:
            barrier.abort()
            raise

    def in_step(loader):
        for batch in loader:
            barrier.wait(120)
            yield batch

    before, fork = encoder.stats()["rows"], multiprocessing.get_context("fork")
    barrier = fork.Barrier(2)
    jobs = [fork.Process(target=job, args=(number,)) for number in range(2)]
    for process in jobs:
        process.start()
    for process in jobs:
        process.join()
    assert [process.exitcode for process in jobs] == [0, 0]
    share = (encoder.stats()["rows"] - before) / (2 * ROWS)
    assert share < 0.9, share
    return f"{share:.2f} rows computed for each one delivered"


def async_calls():
    async def call_all():
        return await asyncio.gather(*(encoder.call_async(row[None]) for row in images))

    began = time.monotonic()
    assert_matches(torch.cat(asyncio.run(call_all())), slice(None))
    return f"{ROWS / (time.monotonic() - began):,.0f} rows/s"


def a_kill_loses_no_call():
    pid = encoder.stats()["pid"]
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(encoder, images.split(4))
        os.kill(pid, signal.SIGKILL)
        assert_matches(torch.cat(list(results)), slice(None))
    assert encoder.stats()["pid"] != pid


def a_device_side_assertion_fails_only_its_caller():
    with SharedModel("table", load_table, batch_timeout=0.05) as table:

        async def call_all():
            calls = [table.call_async(torch.tensor([index])) for index in (1, 99, 2)]
            return await asyncio.gather(*calls, return_exceptions=True)

        first, bad, last = asyncio.run(call_all())
        assert (first.item(), last.item(), first.dtype) == (1, 2, torch.bfloat16)
        assert isinstance(bad, Exception)
        assert table(torch.tensor([3])).item() == 3
        return type(bad).__name__


images = torch.stack([image(index) for index in range(ROWS)])
with torch.no_grad():
    expected = torch.cat([rows.cpu() for rows in map(load_encoder(), images.split(64))])

options = {"max_batch_size": 32, "batch_timeout": 0.002, "allowed_batch_sizes": [1, 8, 32]}
with SharedModel("resnet18", load_encoder, **options) as encoder:
    for check in [
        cuda_input_is_split_and_padded,
        forked_torch_workers,
        async_calls,
        a_kill_loses_no_call,
        a_device_side_assertion_fails_only_its_caller,
        two_trainers_in_a_shared_feed,
    ]:
        print(f"ok {check.__name__}: {check() or 'done'}", flush=True)
    print(encoder.stats())
