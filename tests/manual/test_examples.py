import re

import pytest

from harness import wait_until
from jobs.launch import TESTS, output_of, python, torchrun

pytestmark = pytest.mark.slow

EXAMPLES = TESTS.parent / "examples"


def run(*arguments):
    with python(*arguments) as process:
        return output_of(process)


def numbers(pattern, text):
    return [float(found) for found in re.findall(pattern, text)]


def test_optuna_sweep():
    output = run(EXAMPLES / "optuna_sweep.py")
    states = re.findall(r"^([A-Z]+) ", output, re.MULTILINE)
    assert len(states) == 12
    assert set(states) == {"COMPLETE", "PRUNED"}
    assert max(numbers(r"(\d+)% prepared", output)) > 25
    assert numbers(r"best accuracy (\S+)", output)[0] > 0.7


def test_ddp_mixup_resumes_in_the_middle_of_an_epoch(tmp_path):
    script = EXAMPLES / "ddp_mixup.py", tmp_path / "run.pt"
    before = 20 * 32 * 2
    assert run(*torchrun(), *script, "--stop-after", 20) == f"trained on {before} samples\n"
    assert run(*torchrun(1), *script) == f"trained on {3 * 1024 - before} samples\n"


def test_jax_loop():
    first, second, third = numbers(r"loss (\S+)", run(EXAMPLES / "jax_loop.py"))
    assert first > second > third


def test_rollouts(capfd):
    output = run(EXAMPLES / "rollouts.py")
    pattern = r"(\w+): read (\d+), skipped (\d+), shared (\d+), from (\d+) workers, error (\S+)"
    learners = {name: list(map(float, rest)) for name, *rest in re.findall(pattern, output)}
    read, _, _, workers, error = learners["fast"]
    assert (read, workers >= 2, error < 0.01) == (601 * 64, True, True)
    _, skipped, shared, _, _ = learners["slow"]
    assert skipped > 0 and shared > 0
    assert "starting another" in capfd.readouterr().err


def test_augmentation_sweep_decodes_each_image_once():
    output = run(EXAMPLES / "augmentation_sweep.py")
    [read], [decoded] = (
        numbers(r"(\d+) images were read", output),
        numbers(r"(\d+) decoded", output),
    )
    assert read >= 4 * 3 * 576 and 768 <= decoded <= 768 * 1.2
    assert min(numbers(r"accuracy (\S+)", output)) > 0.7


def test_cached_features_are_encoded_by_the_first_run_alone():
    for encoded in (192, 0):
        with python(EXAMPLES / "cached_features.py", HF_HUB_OFFLINE="0") as process:
            output = output_of(process)
        assert numbers(r"(\d+) images were encoded", output) == [encoded]
        assert max(numbers(r"accuracy (\S+)", output)) > 0.8


def test_trials_hold_one_copy_of_their_array():
    output = run(EXAMPLES / "one_copy.py", 200)
    assert output.startswith("8 trials each changed their own 200 MB")
    assert 200 <= numbers(r"held (\d+) MB", output)[0] < 300


def test_cross_validation():
    output = run(EXAMPLES / "cross_validation.py")
    accuracies, shared = numbers(r"accuracy (\S+),", output), numbers(r"(\d+)% prepared", output)
    assert len(accuracies) == 5 and min(accuracies) > 0.7 and sum(shared) / 5 > 40


def test_webdataset_sweep_shares_and_keeps_its_losses(tmp_path, capfd):
    def sweep(*launcher):
        command = *launcher, EXAMPLES / "webdataset_sweep.py", tmp_path / "shards", "--lr"
        with python(*command, 0.001) as first, python(*command, 0.003) as second:
            # If one fails, the other may wait for ever.
            wait_until(lambda: first.poll() is not None or second.poll() is not None, 170)
            ended_first = sorted([first, second], key=lambda it: it.returncode is None)
            return sorted(map(output_of, ended_first))

    plain = sweep()
    for output in plain:
        before, after = numbers(r"loss (\S+)", output)
        assert before > after
    together = TESTS / "jobs/kept_together.py", tmp_path
    assert sweep("-m", "potluck", "run", "--share", "stripes", *together) == plain
    errors, rows = capfd.readouterr().err, 2 * 2048
    hits = numbers(rf"delivered {rows} samples, (\d+) from other jobs", errors)
    assert len(hits) == 2, errors
    # The ideal is all the rows of one job, less the starts that each job makes itself.
    assert sum(hits) > 0.6 * rows, errors
