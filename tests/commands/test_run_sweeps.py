"""Two unedited jobs of each framework, which differ in learning rate and batch size."""

import pytest
from PIL import Image

from harness import wait_until
from jobs.launch import TESTS, output_of, python
from jobs.sweep import EPOCHS, JOBS, ROWS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("framework", ["transformers", "timm", "lightning"])
def test_a_sweep_shares_by_default(tmp_path, capfd, framework):
    for row in range(ROWS if framework == "timm" else 0):
        (folder := tmp_path / f"photos/{row % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (24, 20), row).save(folder / f"{row}.jpg")
    script = TESTS / f"jobs/sweep_{framework}.py"
    command = "-m", "potluck", "run", "--share", "sweep", script, tmp_path
    with python(*command, 0.01, 32) as first, python(*command, 0.03, 64) as second:
        # If one fails, the other waits for ever.
        wait_until(lambda: first.poll() is not None or second.poll() is not None, 170)
        for process in sorted([first, second], key=lambda it: it.returncode is None):
            output_of(process)
    errors, calls = capfd.readouterr().err, (tmp_path / "calls").stat().st_size
    assert errors.count(f"delivered {EPOCHS * ROWS} samples") == JOBS, errors
    assert JOBS * EPOCHS * ROWS / calls >= 1.6, errors
