import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from jobs.common import Numbers, pairs
from potluck import DataLoader

TESTS = Path(__file__).parents[1]
LOCAL_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(processes=2):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return ["-m", "torch.distributed.run", "--nproc-per-node", processes, *address]


@contextlib.contextmanager
def python(*arguments, **environment):
    """A running interpreter. What is left of its process group ends with the block."""
    paths = os.pathsep.join(filter(None, [str(TESTS), os.getenv("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **LOCAL_ONLY, "PYTHONPATH": paths, **environment},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            # Not SIGKILL, which would leave torchrun's ranks behind.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def output_of(process):
    output = process.communicate(timeout=170)[0]
    assert process.returncode == 0, output
    return output


def reports(folder, world_size):
    return [json.loads((folder / f"report-{r}.json").read_text()) for r in range(world_size)]


def run_in_company(script, folder, world_size, shares=("job",)):
    """Run a job beside loaders that have read one pass. Returns the reports and their samples."""
    with contextlib.ExitStack() as stack:
        offered = set()
        for share in shares:
            host = DataLoader(
                Numbers(), 8, True, num_workers=1, persistent_workers=True, share=share
            )
            offered |= {pair for batch in stack.enter_context(host) for pair in pairs(batch)}
        ranks = [
            stack.enter_context(python("-m", f"jobs.{script}", folder, **_rank(rank, world_size)))
            for rank in range(world_size)
        ]
        for process in ranks:
            output_of(process)
    return reports(folder, world_size), offered


def _rank(rank, world_size):
    if world_size == 1:
        return {}
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        # Never opened: the ranks meet through a file.
        "MASTER_PORT": "29500",
    }
