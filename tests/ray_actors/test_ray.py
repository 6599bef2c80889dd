"""Workers as Ray actors, on real clusters that can reach nothing but their own loopback."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import SUPPORT, require_namespaces
from potluck import DataLoader

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parents[1]
# In this order, since the last three take the cluster apart.
SCENARIOS = [
    "same_bytes_as_processes",
    "streams_and_placement",
    "errors_and_timeout",
    "skipping_broken_and_deadly_samples",
    "other_files_on_a_node",
    "the_doctors_advice_of_ray",
    "a_file_that_is_opened_on_first_use",
    "idle_and_dropped",
    "killed_trainer",
    "tune_trials_share",
    "lost_actor_and_node",
    "shutdown_under_a_loader",
    "a_loader_that_is_closed_before_the_shutdown",
]
# The process namespace ends all of Ray's processes with the script, however that ends.
ISOLATED = [
    *("unshare", "-rn", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
]


def run_isolated(home, *arguments, seconds=170):
    require_namespaces("--net", "--pid", "--fork", "--mount-proc")
    # Without this file Ray asks cloud metadata addresses who its provider is.
    Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\nprovider: {type: local}\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment |= {
        "HOME": home,
        "RAY_TMPDIR": home,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Which means: stay on 127.0.0.1.
        "POTLUCK_DIR": f"{home}/potluck",
        "PYTHONPATH": os.pathsep.join(
            filter(None, [str(TESTS), str(SUPPORT), os.getenv("PYTHONPATH")])
        ),
    }
    command = [*ISOLATED, sys.executable, *arguments]
    subprocess.run(command, env=environment, check=True, timeout=seconds)


@pytest.fixture(scope="module")
def report(request):
    chosen = [item for item in request.session.items if item.function is test_on_two_nodes]
    names = sorted((item.callspec.params["scenario"] for item in chosen), key=SCENARIOS.index)
    # Not `tmp_path`, which is too long for Ray's sockets.
    with tempfile.TemporaryDirectory() as home:
        run_isolated(home, TESTS / "jobs" / "on_ray.py", home, *names, seconds=590)
        return json.loads(Path(home, "report.json").read_text())


@pytest.mark.timeout(600)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_two_nodes(report, scenario):
    assert report[scenario] is None, report[scenario]


def test_the_example_starts_a_local_cluster(capfd):
    with tempfile.TemporaryDirectory() as home:
        run_isolated(home, TESTS.parent / "examples" / "ray_workers.py")
    output, errors = capfd.readouterr()
    first, second, third = map(float, re.findall(r"1024 samples, loss (\S+)", output))
    assert first > second > third
    assert "Started a local Ray instance" in errors
    assert "View the dashboard" not in errors and "Traceback" not in errors


def test_the_name_may_be_typed_loosely():
    assert DataLoader([1], num_workers=1, executor=" Ray\n").executor == "ray"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"executor": "dask", "num_workers": 1}, "executor must be one of 'ray', not 'dask'"),
        ({"executor": True, "num_workers": 1}, "executor must be one of 'ray', not True"),
        ({"executor": "ray"}, "needs num_workers above 0"),
    ],
)
def test_a_bad_argument_is_named(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        DataLoader([1], **options)


def test_without_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match=r"not installed: pip install ray"):
        DataLoader([1], num_workers=1, executor="ray")


UNPICKLABLE = """
import sys, threading
sys.modules["torch"] = None
import pytest, ray
from potluck import DataLoader

lock = threading.Lock()
with pytest.raises(ValueError, match="the dataset .* cannot be pickled: .*lock"):
    next(iter(DataLoader([lock], num_workers=1, executor="ray")))
with pytest.raises(ValueError, match="collate_fn .* cannot be pickled"):
    next(iter(DataLoader([1], num_workers=1, executor="ray", collate_fn=lambda _: lock)))
assert not ray.is_initialized()
"""


def test_what_cannot_be_pickled_is_refused_before_ray_starts():
    with tempfile.TemporaryDirectory() as home:
        run_isolated(home, "-c", UNPICKLABLE)
