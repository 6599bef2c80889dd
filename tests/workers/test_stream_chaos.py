"""A short version of the chaos run over finite streams."""

import chaos_streams
import pytest

from stream_job import Stateful

pytestmark = pytest.mark.lengthy


def test_a_short_chaos_run_over_streams(tmp_path):
    # One stream keeps it short, and this one can be caught up with in both ways.
    kinds = [kind for kind in chaos_streams.KINDS if kind.stream is Stateful]
    report = chaos_streams.run(faults=10, seed=0, folder=tmp_path, kinds=kinds)
    assert report.faults.total() == 10
