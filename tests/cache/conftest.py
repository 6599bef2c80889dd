import warnings

import pytest
from cache_tools import Tally


@pytest.fixture
def tally(tmp_path_factory):
    return Tally(tmp_path_factory.mktemp("tally") / "calls")


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    """A cache that gives up is still right, so only its warning would show it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cache", UserWarning)
        yield
