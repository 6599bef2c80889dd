"""The frameworks' own functions for seeding a worker do not keep jobs apart."""

import functools
import multiprocessing
import os

import pytest

from potluck._workers.probe import Probe
from potluck._workers.recipe import Recipe
from potluck._workers.setup import WorkerConfig

pytestmark = pytest.mark.slow


def of_lightning():
    from lightning.fabric.utilities.seed import pl_worker_init_function

    return functools.partial(pl_worker_init_function, rank=1)


def of_pytorch_lightning():
    from lightning_fabric.utilities.seed import pl_worker_init_function

    return functools.partial(pl_worker_init_function, rank=1)


def of_transformers():
    from transformers.trainer_utils import seed_worker

    return functools.partial(seed_worker, num_workers=2, rank=1)


@pytest.mark.parametrize("make", [of_lightning, of_pytorch_lightning, of_transformers])
def test_the_probe_sees_no_effect(make):
    recipe = Recipe([1], None, make(), True, False, False, False, config_reads=frozenset())
    config = WorkerConfig(0, 2, 0, os.getpid(), uses_torch=True, is_endless=False)
    with Probe(multiprocessing.get_context("fork"), recipe, config, [0], [], 0) as probe:
        assert probe.findings.seconds and not probe.findings.init_has_effect
