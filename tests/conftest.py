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


def pytest_ignore_collect(collection_path, config):
    """A run without the slow tests does not import a file whose `pytestmark` is slow.

    Such a file loads large libraries, and they would make every later fork slower.
    """
    leaves_out_slow = config.option.markexpr.startswith("not slow")
    if leaves_out_slow and collection_path.match("test_*.py"):
        is_slow = re.search(r"^pytestmark = .*mark\.slow", collection_path.read_text(), re.M)
        return True if is_slow else None
    return None
