"""SharedModel against mosec and LitServe, a bare socket, and jobs with their own encoders.

    python benchmarks/shared_model.py [--only serving|trials]

Needs mosec, litserve, torch and timm. The servers run in a network namespace that has only
loopback (`unshare -rn`).
"""

import argparse
import collections
import contextlib
import functools
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import shared_model_peers as peers

from potluck.batching import SharedModel

CALLERS = 16
EXAMPLE = Path(__file__).parents[1] / "examples" / "linear_probes.py"
FORK = multiprocessing.get_context("fork")
ROW = np.random.default_rng(1).random((1, peers.INPUTS), np.float32)


def time_calls(call, seconds):
    latencies, now = [], time.perf_counter()
    end = now + seconds
    while now < end:
        call(ROW)
        began, now = now, time.perf_counter()
        latencies.append(now - began)
    return latencies


def measure(connect, callers, seconds):
    """Calls per second, and p50 and p99 in µs, of processes that call back to back."""
    expected, ready, results = peers.load_network()(ROW), FORK.Barrier(callers), FORK.Queue()

    def caller():
        call = connect()
        np.testing.assert_allclose(call(ROW), expected, rtol=1e-3, atol=1e-3)
        time_calls(call, 0.3)
        ready.wait(60)
        results.put(time_calls(call, seconds))

    processes = [FORK.Process(target=caller, daemon=True) for _ in range(callers)]
    for process in processes:
        process.start()
    latencies = [results.get(timeout=60 + seconds) for _ in processes]
    for process in processes:
        process.join()
    rate = sum(len(own) / sum(own) for own in latencies)
    return rate, *np.percentile(np.concatenate(latencies), [50, 99]) * 1e6


@contextlib.contextmanager
def echo():
    """Sends a row over a Unix socket to another Python process, and gets it back."""
    near, far = socket.socketpair()

    def serve():
        while True:
            far.sendall(far.recv(ROW.nbytes, socket.MSG_WAITALL))

    def call(row):
        near.sendall(row)
        near.recv(ROW.nbytes, socket.MSG_WAITALL)

    process = FORK.Process(target=serve, daemon=True)
    process.start()
    yield call
    process.kill()


@contextlib.contextmanager
def shared_model(name, size=CALLERS):
    with SharedModel(name, peers.load_network, max_batch_size=size, batch_timeout=0.002) as model:
        yield lambda: model


def print_row(*cells):
    print("|", " | ".join(c if isinstance(c, str) else f"{c:,.0f}" for c in cells), "|", flush=True)


def throughput(seconds):
    """Each server at the batch size that suits it best."""
    runs = collections.defaultdict(list)
    for size in (1, CALLERS // 2, CALLERS):
        with shared_model(f"batches of {size}", size) as connect:
            runs["SharedModel"].append((*measure(connect, CALLERS, seconds), size))
        for peer in ("mosec", "LitServe"):
            with peers.serve(peer, size) as connect:
                for client in peers.CLIENTS:
                    figures = measure(functools.partial(connect, client), CALLERS, seconds)
                    runs[f"{peer} from {client}"].append((*figures, size))
    print(f"| {CALLERS} single-row callers | calls/s | p50 µs | p99 µs | batch size | ratio |")
    print("|---|---|---|---|---|---|")
    ours = max(runs["SharedModel"])[0]
    for name, figures in runs.items():
        print_row(name, *max(figures), f"{ours / max(figures)[0]:.1f}")
    print()


def lone_call(seconds):
    print("| a lone caller | calls/s | p50 µs | p99 µs |\n|---|---|---|---|")
    with echo() as round_trip, shared_model("lone") as connect:
        calls = {
            "the model, called directly": peers.load_network(),
            "SharedModel": connect(),
            "a Unix socket round trip": round_trip,
        }
        connect()(ROW)
        # In turns, because the cost of a wake-up drifts with where the kernel puts the processes.
        rounds = [[time_calls(call, seconds / 30) for call in calls.values()] for _ in range(30)]
    medians = []
    for name, parts in zip(calls, zip(*rounds, strict=True), strict=True):
        latencies = np.concatenate(parts) * 1e6
        medians.append(np.median(latencies))
        print_row(name, 1e6 / latencies.mean(), medians[-1], np.percentile(latencies, 99))
    direct, shared, trip = medians
    added = shared - direct
    print(f"\nA lone call adds {added:.0f} µs: {added / trip:.1f} round trips.\n")


def trials(images):
    def run(*flags):
        began = time.monotonic()
        said = subprocess.check_output([sys.executable, EXAMPLE, *flags], text=True)
        return float(re.search(r"took (\S+) s", said)[1]), time.monotonic() - began

    huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    alone, shared = run(f"--images={images}", "--alone"), run(f"--images={images}")
    print(f"| four trials, {images} images | training, s | with start-up, s |\n|---|---|---|")
    print_row("each with its own encoder", *(f"{seconds:.1f}" for seconds in alone))
    print_row("SharedModel in a shared feed", *(f"{seconds:.1f}" for seconds in shared))
    print_row("ratio", *(f"{a / b:.1f}" for a, b in zip(alone, shared, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=["serving", "trials"])
    parser.add_argument("--seconds", type=float, default=2, help="for each measurement")
    parser.add_argument("--images", type=int, default=768, help="for each trial")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.isolated:
        throughput(options.seconds)
        lone_call(options.seconds)
        return
    with tempfile.TemporaryDirectory() as directory:
        os.environ["POTLUCK_DIR"] = os.environ["TMPDIR"] = directory
        if options.only != "trials":
            isolate = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
            command = [sys.executable, __file__, "--isolated", f"--seconds={options.seconds}"]
            one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            subprocess.run([*isolate, *command], env=os.environ | one_thread, check=True)
        if options.only != "serving":
            trials(options.images)


if __name__ == "__main__":
    main()
