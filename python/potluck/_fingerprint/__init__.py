"""Decides whether two datasets prepare the same samples. See docs/fingerprint.md.

A false "same" corrupts an experiment and a false "different" only costs speed, so every doubt
is settled towards "different". A fingerprint carries out none of the dataset's imports, and
draws no random number.
"""

import sys
from dataclasses import dataclass, field
from typing import Any

from potluck._fingerprint.aliases import aliases_in
from potluck._fingerprint.methods import MethodCall
from potluck._fingerprint.origins import is_library
from potluck._fingerprint.outline import first_difference
from potluck._fingerprint.parts import HeldFile, Trace, Versioned
from potluck._fingerprint.seeders import only_seeds
from potluck._fingerprint.tables import Tables
from potluck._fingerprint.unlisted import reaches_unlisted_library
from potluck._fingerprint.walk import Walk
from potluck._fingerprint.watch import StateWatch

__all__ = [
    "Fingerprint",
    "HeldFile",
    "MethodCall",
    "StateWatch",
    "Tables",
    "Trace",
    "Versioned",
    "aliases_in",
    "fingerprint",
    "first_difference",
    "held_generators",
    "is_library",
    "only_seeds",
    "reaches_unlisted_library",
    "sample_digest",
    "search",
]


@dataclass(frozen=True)
class Fingerprint:
    digest: bytes
    """Sixteen bytes that cover everything readable, and the type of everything else."""
    opaque: str | None
    """Why the digest cannot be trusted between processes, or None if it can."""
    outline: dict[str, str] = field(compare=False)
    """A short text for each of the first parts, by path. `first_difference` compares two."""


def fingerprint(
    value: object,
    name: str = "dataset",
    tables: Tables | None = None,
    *,
    audited: bool = False,
    trace: Trace | None = None,
) -> Fingerprint:
    """Digest `value` and the code that it reaches. `name` starts every path.

    `audited` says that samples will also be compared while they are shared. The fingerprint then
    leaves out what the code does not seem to read, such as the learning rate in a held config.
    `trace` is filled in with what was looked at.
    """
    if tables:
        tables.begin_walk()
    walk = Walk(tables=tables, audited=audited, trace=trace)
    digest = walk.digest_with_settings(value, name)
    if audited and "monai" in sys.modules and walk.reuses_draws():
        return fingerprint(value, name, tables, trace=trace)
    return Fingerprint(digest, walk.opaque, walk.outline.texts)


def sample_digest(sample: object) -> bytes:
    """Digest a prepared sample by its content, even where that lies in a mapped file."""
    return Walk(data="content").digest(sample, "sample")


def search(*roots: object) -> Trace:
    """What `roots` reach, found without reading their arrays and long tables."""
    walk = Walk(data="skip")
    walk.digest(roots, "roots")
    return walk.trace


def held_generators(*roots: object) -> list[Any]:
    """The random generators that `roots` reach, each once, in a repeatable order."""
    return search(*roots).generators
