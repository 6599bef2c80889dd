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


# These need a training framework, another large library, Ray or a cluster. `make quick` omits them.
SLOW = re.compile(
    r"cluster/|shared_model/|test_(ddp|demo|docs|examples|frameworks|ray|run|vision|\w*libraries)\.py"
    r"|test_real_pipelines"
)


def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW.search(item.nodeid):
            item.add_marker(pytest.mark.slow)
