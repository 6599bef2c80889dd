"""Decides whether two datasets prepare the same samples. See docs/fingerprint.md.

A false "same" corrupts an experiment and a false "different" only costs speed, so every doubt
is settled towards "different". Taking a fingerprint changes nothing and draws no random number.
"""

from dataclasses import dataclass, field
from typing import Any

from potluck._fingerprint.tables import Tables
from potluck._fingerprint.walk import Walk

__all__ = ["Fingerprint", "Tables", "fingerprint", "held_generators", "sample_digest"]


@dataclass(frozen=True)
class Fingerprint:
    digest: bytes
    """Sixteen bytes that cover everything readable, and the type of everything else."""
    opaque: str | None
    """Why the digest cannot be trusted between processes, or None if it can."""
    outline: dict[str, bytes] = field(compare=False)
    """The digests of the value and of its first few parts, by attribute path."""


def fingerprint(value: object, name: str = "dataset", tables: Tables | None = None) -> Fingerprint:
    """Digest `value` and the code that it reaches. `name` starts the path in `opaque`."""
    if tables:
        tables.begin_walk()
    walk = Walk(tables=tables)
    digest = walk.digest(value, name)
    return Fingerprint(digest, walk.opaque, walk.outline | {name: digest})


def sample_digest(sample: object) -> bytes:
    """Digest a prepared sample by its content, even where that lies in a mapped file."""
    return Walk(data="content").digest(sample, "sample")


def held_generators(*roots: object) -> list[Any]:
    """The random generators that `roots` reach, each once, in a repeatable order."""
    walk = Walk(data="skip")
    walk.digest(roots, "roots")
    return walk.generators
