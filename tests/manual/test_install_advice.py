"""The name `potluck` on the public index belongs to another project, so nothing may point there."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ("benchmarks", "crates", "docs", "examples", "python")
SUFFIXES = (".json", ".md", ".py", ".pyi", ".rs", ".sbatch", ".yaml")
# An installer, perhaps options and other packages, and the bare name. `potluck @ URL`, a path
# and a wheel's file name are fine.
FROM_THE_INDEX = re.compile(
    r"""\b(?:(?:pip[3x]?|conda|mamba|tool)\s+(?:install|download)|(?:uv|poetry|pdm)\s+add|uvx)"""
    r"""\s+(?:[\w=<>.\[\],'"-]+[ \t]+)*?["']?potluck(?![\w/-]|(?:\[[^\]]*\])?\s*@)""",
    re.IGNORECASE,
)


@pytest.mark.parametrize(
    ("text", "is_from_the_index"),
    [
        ("run: pip install 'potluck[ray]'", True),
        ("pip3 install -U torch Potluck==0.1", True),
        ("uv add\npotluck.", True),
        ('pip install ".[demo]"\npotluck demo', False),
        ("pip install ./potluck potluck-0.1.0-cp310-abi3-linux_x86_64.whl", False),
        ("pip install 'potluck[ray] @ git+file:///src/potluck'", False),
    ],
)
def test_the_pattern(text, is_from_the_index):
    assert bool(FROM_THE_INDEX.search(text)) == is_from_the_index


def test_no_page_or_message_suggests_the_public_index():
    files = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
    found = [
        f"{path.relative_to(ROOT)}: {match[0]}"
        for path in [ROOT / "README.md", *files]
        if path.suffix in SUFFIXES
        for match in FROM_THE_INDEX.finditer(path.read_text())
    ]
    assert found == []
