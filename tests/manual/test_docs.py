"""The manual's Python examples run as they stand, and its links lead somewhere.

The blocks marked `python` on a page are run as one script, from top to bottom. A block marked `py`
is a fragment that needs a cluster, so it is only compiled.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *DOCS, ROOT / "CHANGELOG.md", ROOT / "examples/README.md"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks_of(page, *languages):
    return [code for language, code in BLOCK.findall(page.read_text()) if language in languages]


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def links_of(page):
    """Each link within the repository, as a path and an anchor that may be empty."""
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


# test_run.py runs the README's script, with the images and the commands that it needs.
@pytest.mark.parametrize("page", [page for page in DOCS if blocks_of(page, "python")], ids=name_of)
def test_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks_of(page, "python")))
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_example_escapes_being_run(page):
    """An example that is moved to another page must keep the mark that has it run."""
    for fragment in blocks_of(page, "py"):
        compile(fragment, name_of(page), "exec")
        assert "import " not in fragment
    for block in blocks_of(page, "", "sh", "text"):
        assert not re.search(r"^(from \S+ )?import |DataLoader\(", block, re.M)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert broken == []


def test_every_page_and_example_is_listed():
    assert set(DOCS) <= {path for path, _ in links_of(README)}
    scripts = set((ROOT / "examples").glob("*.py")) - {ROOT / "examples/stripes.py"}
    assert scripts <= {path for path, _ in links_of(ROOT / "examples/README.md")}


def test_the_pages_that_the_source_names_exist():
    folders = ("benchmarks", "crates", "examples", "python")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*")]
    sources = [file.read_text() for file in files if file.suffix in (".py", ".pyi", ".rs")]
    named = {name for source in sources for name in re.findall(r"docs/[\w-]+\.md", source)}
    assert named and named <= set(map(name_of, DOCS))
