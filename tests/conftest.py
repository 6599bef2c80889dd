import importlib
import multiprocessing
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from harness import Trainer

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
# Many tests define a dataset on the spot, which only a forked worker can have. The trainers that
# they start as processes keep their Python's default, which from 3.14 on is forkserver.
multiprocessing.set_start_method("fork", force=True)


@pytest.fixture(autouse=True)
def potluck_dir(monkeypatch):
    """Each test has a runtime directory of its own, so no test meets another's feeds."""
    path = tempfile.mkdtemp(prefix="potluck-test-")
    monkeypatch.setenv("POTLUCK_DIR", path)
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture(autouse=True)
def cache_dir(monkeypatch):
    """Each test has a cache of its own, and none touches the user's."""
    path = tempfile.mkdtemp(prefix="potluck-test-cache-")
    monkeypatch.setenv("POTLUCK_CACHE_DIR", path)
    monkeypatch.delenv("POTLUCK_CACHE_LIMIT", raising=False)
    yield Path(path)
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def start():
    """Starts trainer processes, and ends whichever are left after the test."""
    started = []

    def start(*arguments, **options):
        started.append(Trainer(*arguments, **options))
        return started[-1]

    yield start
    for trainer in started:
        trainer.discard()


@pytest.fixture
def monai(monkeypatch):
    import torch

    # MONAI decorates its networks with these on import, and the newest torch lacks some of them.
    for name in ("script", "interface", "script_if_tracing", "export", "unused"):
        if not hasattr(torch.jit, name):
            monkeypatch.setattr(torch.jit, name, lambda decorated: decorated, raising=False)
    return importlib.import_module("monai")


# `make quick` omits the tests with these markers, which pyproject.toml explains.
MARKED = {
    "slow": re.compile(
        r"cluster/|images/|batching/test_model|test_real_pipelines"
        r"|test_(cache_draws|cache_files|ddp|demo|docs|examples|frameworks|ray|run|\w*libraries)\.py"
    ),
    "lengthy": re.compile(
        r"test_(cache_loaders|cache_model|containers|environment|faults|stuck_workers|watching)\.py"
        r"|test_random_structures|test_other_start_methods|test_ray_object_refs|test_no_pair_of"
        r"|test_a_seeded_run_repeats|test_a_state_between_passes|test_substitutes_and_collation"
        r"|test_four_trainers|test_late_slow|test_the_world_size|test_after_a_kill"
        r"|test_stateful\.py::test_a_\w*(stream|sampler)\[.*num_workers"
    ),
}


def pytest_ignore_collect(collection_path, config):
    """Files that will not run are not imported, since their libraries make every fork slower."""
    name = os.path.relpath(collection_path, Path(__file__).parent)
    if config.option.markexpr.startswith("not slow") and MARKED["slow"].search(name):
        return True
    return None


def pytest_collection_modifyitems(items):
    for item in items:
        for marker, pattern in MARKED.items():
            if pattern.search(item.nodeid):
                item.add_marker(marker)
