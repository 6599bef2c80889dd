"""Generated scripts see the same under Potluck as under torch.

Unshared, that means every bit. In company it means exact passes, the order that the script chose,
current data and fresh augmentation. POTLUCK_SCRIPTS sets how many scripts run, and POTLUCK_SEED
replays one.
"""

import functools
import itertools
import os

import pytest
from script_checks import differences, have_shared
from script_runner import Crashed, run
from scripts_alone import script_alone
from scripts_in_company import THEMES, script_in_company

pytestmark = pytest.mark.lengthy

USUAL_SEEDS = range(90)
REPLAYED = os.environ.get("POTLUCK_SEED")
SEEDS = [int(REPLAYED)] if REPLAYED else range(int(os.getenv("POTLUCK_SCRIPTS", len(USUAL_SEEDS))))


def script_of(seed):
    turn, place = divmod(seed, 4)
    return script_alone(seed) if place else script_in_company(seed, THEMES[turn % len(THEMES)])


@functools.cache
def outcome(seed, under):
    """The first differences from torch, if any, and whether the script's jobs shared samples."""
    script = script_of(seed)
    try:
        runs = run(script, "torch"), run(script, under)
    except Crashed as crash:
        return str(crash), False
    return "\n".join(itertools.islice(differences(script, *runs), 6)), have_shared(script, *runs)


def check(seed, under):
    if difference := outcome(seed, under)[0]:
        advice = f"Replay this script with POTLUCK_SEED={seed}."
        pytest.fail(f"{difference}\n\n{script_of(seed)}\n\n{advice}", pytrace=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_script_sees_what_it_would_under_torch(seed):
    check(seed, "potluck")


@pytest.mark.parametrize("seed", SEEDS[::21])
def test_torch_agrees_with_itself(seed):
    """A script that depends on timing would blame Potluck for nothing."""
    check(seed, "torch")


@pytest.mark.skipif(bool(REPLAYED), reason="one script need not share")
@pytest.mark.parametrize("way", ["class", "run"])
def test_jobs_in_company_do_share(way):
    """Jobs that never shared would keep every promise, and show nothing by it."""
    scripts = [it for it in map(script_of, USUAL_SEEDS) if it.share]
    seeds = [it.seed for it in scripts if all(job.way == way for job in it.jobs)]
    assert any(outcome(seed, "potluck")[1] for seed in seeds), f"none of {seeds} shared"
