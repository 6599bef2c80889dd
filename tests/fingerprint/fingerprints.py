"""What the tests of the fingerprint have in common."""

import contextlib
import textwrap

from potluck._fingerprint import ConfigWatch, fingerprint


def watched_fingerprint(value, audited=False, read=None, **options):
    """`audited` leaves out unread settings. As in a worker, `read(value)` then runs under a watch,
    and the fingerprint is taken again for as long as that sees a read which did not count."""
    reads = frozenset() if audited else None
    while True:
        found = fingerprint(value, config_reads=reads, **options)
        with ConfigWatch(found.configs) as watch, contextlib.suppress(Exception):
            read and read(value)
        if not watch.reads:
            return found
        assert not watch.reads <= reads, "the watch reports what counts already"
        reads |= watch.reads


def digest(value, **options):
    result = watched_fingerprint(value, **options)
    assert result.opaque is None
    assert len(result.digest) == 16
    return result.digest


def script(source, file="script.py", **variables):
    """The `dataset` that a script defines."""
    namespace = {"__name__": "__main__", **variables}
    exec(compile(textwrap.dedent(source), file, "exec"), namespace)
    return namespace["dataset"]
