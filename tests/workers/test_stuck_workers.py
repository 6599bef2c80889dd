"""Slow samples are prepared once, and a worker that hangs is reported and replaced."""

import re

import pytest

from harness import stretched, wait_until
from potluck import DataLoader
from potluck.errors import Unavailable
from samples import Samples, assert_exact, calls, one_pass

pytestmark = pytest.mark.lengthy


def test_slow_samples_are_prepared_once(tmp_path):
    dataset = Samples(12, delay=1.2, folder=tmp_path)
    assert_exact([one_pass(DataLoader(dataset, 2, num_workers=6))], 12)
    assert calls(tmp_path) == 12


@pytest.mark.parametrize("index", [0, 17])
@pytest.mark.parametrize("options", [{"num_workers": 1}, {"num_workers": 0, "share": "s"}])
def test_a_timeout_replaces_a_worker_that_hangs(tmp_path, caplog, options, index):
    dataset = Samples(40, folder=tmp_path, traps={index: "hang once"})
    with DataLoader(dataset, 4, timeout=stretched(1), **options) as loader:
        assert_exact([one_pass(loader)], 40)
    assert re.search(rf"(?s)dataset\[{index}\].* in _spring\n.* in __getitem__", caplog.text)


def test_a_sample_that_always_hangs_ends_in_an_error_with_its_stack():
    loader = DataLoader(Samples(40, traps={17: "hang"}), 4, num_workers=1, timeout=stretched(0.5))
    with pytest.raises(Unavailable, match=r"(?s)timed out .* dataset\[17\].* in _spring"):
        one_pass(loader)


def test_without_a_timeout_a_hang_is_reported(start):
    trainer = start({"traps": {17: "hang"}}, share=None, shuffle=False).finish_in_background()
    report = r"(?s)dataset\[17\] for 1\d s; timeout= would replace it.* in _spring"
    wait_until(lambda: re.search(report, trainer.log()))
