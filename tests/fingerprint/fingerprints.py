"""What the tests of the fingerprint have in common."""

import textwrap

from potluck._fingerprint import fingerprint


def digest(value, **options):
    result = fingerprint(value, **options)
    assert result.opaque is None
    assert len(result.digest) == 16
    return result.digest


def script(source, file="script.py", **variables):
    """The `dataset` that a script defines."""
    namespace = {"__name__": "__main__", **variables}
    exec(compile(textwrap.dedent(source), file, "exec"), namespace)
    return namespace["dataset"]
