"""Endpoints on loopback, which need no network namespace."""

import socket
import subprocess
import sys

import pytest
import torch

import potluck
from harness import feeds, wait_until
from potluck._native import Endpoint

pytestmark = pytest.mark.slow

BUILDER = """
import torch

def build():
    dataset = torch.utils.data.TensorDataset(torch.arange(50))
    sampler = torch.utils.data.WeightedRandomSampler([1] * 25 + [0] * 25, 40)
    return torch.utils.data.DataLoader(dataset, sampler=sampler)
"""


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("POTLUCK_TOKEN", "a-token-for-these-tests-alone")


def test_the_variable_moves_the_port_of_auto_and_of_no_other_endpoint(monkeypatch):
    monkeypatch.setenv("POTLUCK_AUTO_PORT", "12345")
    ports = [str(Endpoint(it)).rpartition(":")[2] for it in (" Auto", "auto:7", "localhost")]
    assert ports == ["12345", "7", "29600"]


def test_a_lender_serves_a_feed_that_draws_with_replacement(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"127.0.0.1:{free.getsockname()[1]}"
    (tmp_path / "builder.py").write_text(BUILDER)
    exec(BUILDER, namespace := {})
    model = namespace["build"]()
    options = {"sampler": model.sampler, "order": "any", "share": "a", "endpoint": endpoint}
    command = [sys.executable, "-m", "potluck", "lend", "builder:build", "--workers", "2"]
    with potluck.DataLoader(model.dataset, 10, num_workers=1, **options) as loader:
        list(loader)
        with subprocess.Popen([*command, "--endpoint", endpoint], cwd=tmp_path) as lender:
            try:
                wait_until(lambda: len(feeds()[0]["workers"]) == 3)
                drawn = torch.cat([batch for (batch,) in loader])
            finally:
                lender.terminate()
    assert len(drawn) == 40 and drawn.max() < 25
