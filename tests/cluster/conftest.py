import os

import pytest
from hosts import Network
from simulated import slurm

from harness import require_namespaces

SCHEDULERS = ("SM_", "SLURM", "PET_", "MASTER_", "TORCHELASTIC_", "TF_CONFIG", "JOB_COMPLETION")


@pytest.fixture(autouse=True)
def no_scheduler(monkeypatch, tmp_path):
    """The tests may themselves run in a cluster, of which they must see nothing."""
    for name in list(os.environ):
        if name.startswith((*SCHEDULERS, "POTLUCK_")) and name != "POTLUCK_DIR":
            monkeypatch.delenv(name)
    monkeypatch.setenv("SAGEMAKER_BASE_DIR", str(tmp_path))


@pytest.fixture
def variables(monkeypatch):
    def variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(name, str(value))

    return variables


@pytest.fixture
def network(tmp_path):
    """A network of its own: torchrun listens on every interface, and on fixed ports."""
    require_namespaces("--net", "--mount")
    with Network(tmp_path) as network:
        yield network


@pytest.fixture
def hosts(network):
    """Three nodes of a Slurm job."""
    return [network.host(f"n{at + 1}", **slurm(at, 3)) for at in range(3)]
