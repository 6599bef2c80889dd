"""Decides whether two datasets prepare the same samples. See docs/fingerprint.md.

A false "same" corrupts an experiment and a false "different" only costs speed, so every doubt
is settled towards "different". A fingerprint carries out none of the dataset's imports, and
draws no random number.
"""

import sys
from dataclasses import dataclass, field

from potluck._fingerprint.config_watch import ConfigWatch, report_dependence
from potluck._fingerprint.configs import ConfigReads, PartialConfig
from potluck._fingerprint.digest import Digest
from potluck._fingerprint.outline import first_difference
from potluck._fingerprint.tables import Tables
from potluck._fingerprint.watch import StateWatch
from potluck._objects.trace import Trace

__all__ = [
    "ConfigReads",
    "ConfigWatch",
    "Fingerprint",
    "PartialConfig",
    "StateWatch",
    "Tables",
    "fingerprint",
    "first_difference",
    "report_dependence",
]


@dataclass(frozen=True)
class Fingerprint:
    digest: bytes
    """Sixteen bytes that cover everything readable, and the type of everything else."""
    opaque: str | None
    """Why the digest cannot be trusted between processes, or None if it can."""
    outline: dict[str, str] = field(compare=False)
    """A short text for each of the first parts, by path. `first_difference` compares two."""
    configs: list[PartialConfig] = field(compare=False, default_factory=list)
    """The configs of which only some entries count. The code must run under a `ConfigWatch`."""


def fingerprint(
    value: object,
    name: str = "dataset",
    tables: Tables | None = None,
    *,
    config_reads: ConfigReads | None = None,
    trace: Trace | None = None,
) -> Fingerprint:
    """Digest `value` and the code that it reaches. `name` starts every path.

    Without `config_reads`, everything counts. With it, even if it is empty, the caller promises to
    watch the code as it runs and to compare its results, and so unread settings are left out.
    `trace` is filled in with what was reached.
    """
    if tables:
        tables.begin_fingerprint()
    visitor = Digest(trace or Trace(), tables, config_reads)
    digest = visitor.with_settings(value, name)
    if config_reads is not None and "monai" in sys.modules and visitor.reuses_draws():
        return fingerprint(value, name, tables, trace=trace)
    return Fingerprint(digest, visitor.opaque, visitor.outline.texts, visitor.partial_configs)
