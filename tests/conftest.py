import os
import shutil
import tempfile

import pytest

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"


@pytest.fixture(autouse=True)
def potluck_dir(monkeypatch):
    """Each test has a runtime directory of its own, so no test meets another's feeds."""
    path = tempfile.mkdtemp(prefix="potluck-test-")
    monkeypatch.setenv("POTLUCK_DIR", path)
    yield path
    shutil.rmtree(path, ignore_errors=True)
