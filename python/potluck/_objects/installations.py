"""Packages that an installer has put on `sys.path`, in a folder that has no telling name.

`pip install --target` does that. The user's own source may lie in the same folder, so a package is
installed only if the `RECORD` of a `.dist-info` beside it lists all its Python files as they are.
"""

import base64
import csv
import functools
import glob
import hashlib
import os
import re
import sys

from potluck._native import digest_bytes

_TOP_LEVEL = re.compile(r'^"?([^/,"\n]+)', re.MULTILINE)


def installation_of(path: str) -> bytes | None:
    """A digest of the installed package that a file or a folder is a part of, if there is one."""
    for folder in {os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)}:
        if path.startswith(prefix := os.path.join(folder, "")):
            top = path.removeprefix(prefix).partition(os.sep)[0]
            if digest := _installation(folder, top):
                return digest
    return None


@functools.cache
def _installation(folder: str, top: str) -> bytes | None:
    if not (records := _records(folder).get(top)):
        return None
    try:
        rows = (row for record in records for row in csv.reader(_text(record).splitlines()))
        # Compiled bytecode is listed without a hash.
        hashes = {path: it for path, it, _ in rows if it and path.partition("/")[0] == top}
        root = os.path.join(folder, top)
        walk = os.walk(root, followlinks=True)
        files = [os.path.join(it, name) for it, _, names in walk for name in names]
        for file in files or [root]:
            if file.endswith(".py") and not _has_hash(file, hashes[os.path.relpath(file, folder)]):
                return None
    except (KeyError, OSError, ValueError, csv.Error):
        return None
    releases = [os.path.basename(os.path.dirname(record)) for record in records]
    return digest_bytes(repr((releases, sorted(hashes.items()))).encode())


@functools.cache
def _records(folder: str) -> dict[str, list[str]]:
    """For each file or folder in `folder`, the `RECORD` files that mention it."""
    found: dict[str, list[str]] = {}
    for record in sorted(glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD"))):
        for top in set(_TOP_LEVEL.findall(_text(record))):
            found.setdefault(top, []).append(record)
    return found


def _text(record: str) -> str:
    try:
        with open(record, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _has_hash(file: str, listed: str) -> bool:
    algorithm, _, expected = listed.partition("=")
    with open(file, "rb") as source:
        found = hashlib.new(algorithm, source.read()).digest()
    return base64.urlsafe_b64encode(found).decode().rstrip("=") == expected
