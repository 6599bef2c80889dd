"""The package that a message tells the user to install brings the module that was missing."""

import importlib.metadata
import re
import sys

import pytest

from potluck import DataLoader
from potluck._commands import demo
from potluck._commands.demo import photos
from potluck.batching import SharedModel

pytestmark = pytest.mark.slow


def complaint_of(action, capsys):
    try:
        action()
    except Exception as error:
        return str(error)
    return capsys.readouterr().err


def start_demo():
    demo.main(["--data", "/no such folder"])


@pytest.mark.parametrize(
    ("module", "action", "afterwards"),
    [
        ("ray", lambda: DataLoader([1], num_workers=1, executor="ray"), "^$"),
        ("cloudpickle", lambda: SharedModel("absolute", lambda: abs).close(), "^$"),
        ("PIL", start_demo, "no such folder"),
        ("torchvision", start_demo, "no such folder"),
        ("skimage", lambda: photos._photograph("astronaut.png"), "^$"),
    ],
)
def test_a_missing_package(module, action, afterwards, monkeypatch, capsys):
    with monkeypatch.context() as hidden:
        hidden.setitem(sys.modules, module, None)
        package = re.search(r"pip install (?:-U )?(\S+)", complaint_of(action, capsys))[1]
    assert f"{module}/__init__.py" in map(str, importlib.metadata.files(package))
    assert re.search(afterwards, complaint_of(action, capsys))
