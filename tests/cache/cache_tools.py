"""What the cache's tests share. A new wrapper counts as a new job, so most need no process."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

# A job recomputes this many of its first hits.
FIRST_CHECKS = 64


class Tally:
    """Counts the calls of every process. The count is in a file, so it is not a setting."""

    def __init__(self, path):
        self.path = str(path)
        Path(path).touch()

    def add(self):
        with open(self.path, "ab", buffering=0) as file:
            file.write(b".")

    def take(self):
        """The count since the last time."""
        count = os.path.getsize(self.path)
        os.truncate(self.path, 0)
        return count


class Ramps:
    def __init__(self, tally, length=200, width=1000):
        self.tally, self.length, self.width = tally, length, width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.tally.add()
        return np.arange(self.width, dtype=np.float32) + index


def packs(cache_dir):
    return sorted(cache_dir.glob("v2-*/*/*.pack"))


def entries(cache_dir):
    """How many entries are published. Twelve zeros end the index of a complete pack."""
    indexes = []
    for path in cache_dir.glob("v2-*/*/*.index"):
        with contextlib.suppress(FileNotFoundError):
            indexes.append(path.read_bytes())
    return sum(len(index) // 12 - index.endswith(bytes(12)) for index in indexes)


def disk_usage(folder):
    return sum(path.lstat().st_blocks * 512 for path in [folder, *folder.rglob("*")])


@contextlib.contextmanager
def running(script, source, *arguments, prefix=(), **variables):
    """A running script, whose warnings and output come through pipes."""
    # Another job may be starting from this path, and must never find the script empty.
    draft = script.with_suffix(".draft")
    draft.write_text("import numpy as np, os, potluck, sys\n" + textwrap.dedent(source))
    draft.replace(script)
    with subprocess.Popen(
        [*prefix, sys.executable, "-B", script, *map(str, arguments)],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    output, warnings = process.communicate(timeout=120)
    assert process.returncode == 0, warnings
    return output.strip(), warnings


def run(*arguments, **options):
    with running(*arguments, **options) as process:
        return finish(process)
