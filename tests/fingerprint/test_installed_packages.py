"""A package that is installed outside `site-packages` is a library, and the user's own is not."""

import base64
import hashlib
import json
import os
import subprocess
import sys

import pytest

PACKAGE = {
    "toolkit/__init__.py": "from toolkit.steps import scale\n",
    # As the user's own code this could not be compared, since it may read any variable.
    "toolkit/steps.py": "from . import inner\ndef scale(x): return globals()['inner'].by(x)\n",
    "toolkit/inner.py": "def by(x): return 2 * x\n",
    "single.py": "def same(x): return eval('x')\n",
}
SCRIPT = """
import json, potluck, toolkit, single, mine
from potluck._fingerprint import fingerprint
def later(x):
    from toolkit.inner import by
    return by(x)
uses = {"package": lambda x: toolkit.scale(x), "module": single.same, "later": later, "own": mine.f}
found = {name: fingerprint(use) for name, use in uses.items()}
print(json.dumps({name: None if it.opaque else it.digest.hex() for name, it in found.items()}))
"""


def install(folder, files=PACKAGE, version="1.0"):
    """As `pip install --target` leaves it. The project's name is not that of its package."""
    rows = []
    info = f"some_tools-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: some-tools\nVersion: {version}\n"
    for name, text in (files | {f"{info}/METADATA": metadata}).items():
        write(folder / name, text)
        found = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest())
        rows.append(f"{name},sha256={found.decode().rstrip('=')},{len(text)}")
    write(folder / info / "RECORD", "\r\n".join([*rows, f"{info}/RECORD,,", ""]))
    return folder


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def digests(folder, own="def f(x): return x"):
    """By a new process. The user's module lies in the same folder. None stands for opaque."""
    write(folder / "mine.py", own)
    paths = os.pathsep.join([str(folder), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": "1"}
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return digests(install(tmp_path_factory.mktemp("first")))


def test_it_is_equal_wherever_it_lies_and_the_users_module_beside_it_counts_by_code(
    first, tmp_path
):
    other = digests(install(tmp_path / "some [odd] place"), own="def f(x): return -x")
    assert all(first.values())
    assert [name for name in first if first[name] != other[name]] == ["own"]


@pytest.mark.parametrize(
    "change",
    [{"version": "1.1"}, {"files": PACKAGE | {"toolkit/inner.py": "def by(x): return 3 * x\n"}}],
    ids=["version", "another build of one version"],
)
def test_another_release_differs(first, tmp_path, change):
    other = digests(install(tmp_path, **change))
    assert other["package"] not in (None, first["package"])
    assert other["later"] not in (None, first["later"])


CHANGES = {
    "edited": lambda it: write(it / "toolkit/inner.py", "def by(x): return 3 * x\n"),
    "added to": lambda it: write(it / "toolkit/more.py", ""),
    "without a record": lambda it: (it / "some_tools-1.0.dist-info/RECORD").unlink(),
    "editable": lambda it: write(it / "some_tools-1.0.dist-info/RECORD", "tools.pth,sha256=a,1\n"),
    "damaged record": lambda it: write(it / "some_tools-1.0.dist-info/RECORD", "toolkit/,\0\n"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_what_is_not_as_an_installer_left_it_counts_by_its_code(tmp_path, change):
    change(install(tmp_path))
    assert digests(tmp_path)["package"] is None
