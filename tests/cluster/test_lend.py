"""`potluck lend` on hosts that do not train."""

import re
from pathlib import Path

import pytest
from hosts import finish
from simulated import sagemaker_groups, slurm

from harness import assert_nothing_left, stretched, wait_until
from samples import assert_exact

pytestmark = pytest.mark.slow

SLOW = {"length": 200, "delay": 0.005}
EXAMPLES = Path(__file__).parents[2] / "examples/cluster"


@pytest.fixture(autouse=True)
def builders(tmp_path):
    (tmp_path / "builders.py").write_text(
        f"from samples import Samples\nslow = lambda: Samples(**{SLOW})\nother = Samples"
    )


def workers(host):
    return sum(w["state"] != "starting" for feed in host.feeds() for w in feed["workers"])


def lend(host, *options):
    return host.potluck("lend", "builders:slow", "--workers", 6, "--linger", 0, *options)


def test_a_lender_works_on_many_samples_at_once_for_a_latency_bound_trainer(hosts, tmp_path):
    lender = lend(hosts[2])
    trainer = hosts[0].trainer(SLOW)
    trainer.read()
    wait_until(lambda: workers(hosts[0]) == 7)
    trainer.finish()
    trainer.check_passes_in_background(tmp_path / "report")
    # The trainer's one worker could wait for only one sample at a time.
    wait_until(lambda: [it["state"] for it in hosts[0].feeds()[0]["workers"]].count("busy") > 3)
    (tmp_path / "report.stop").touch()
    assert trainer.answer()
    assert_exact(trainer.passes(), 200)
    assert len(hosts[0].feeds()[0]["trainers"]) == 1

    trainer.quit()
    finish(lender)
    assert_nothing_left()


def test_a_lost_lending_host_loses_no_sample(hosts):
    lend(hosts[2])
    endpoint = f"auto,read_timeout={stretched(1)}"
    trainers = [host.trainer(SLOW, endpoint=endpoint) for host in hosts[:2]]
    for trainer in trainers:
        trainer.read()
    wait_until(lambda: workers(hosts[0]) == 8)
    for trainer in trainers:
        trainer.read(5)
        trainer.finish_in_background(3)
    hosts[2].crash()
    for trainer in trainers:
        assert_exact(trainer.answer(), 200)
    wait_until(lambda: workers(hosts[0]) == 2)


def test_the_endpoint_may_be_a_host_that_only_lends(hosts):
    lend(hosts[0])
    trainer = hosts[1].trainer(SLOW, num_workers=0)
    trainer.read()
    wait_until(lambda: workers(hosts[0]) == 6)
    assert_exact(trainer.finish(2), 200)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["builders:other", "--share", "test"], "the fingerprint here differs, in .*dataset.delay"),
        (["builders:absent"], "'builders:absent' is not a module:function"),
        (["builders:slow", "--share", "absent", "--wait", 0], "nothing was lent"),
    ],
)
def test_a_lender_says_why_it_cannot_help(hosts, arguments, message):
    hosts[0].trainer(SLOW).read()
    lender = hosts[1].potluck("lend", *arguments)
    assert re.search(message, lender.communicate()[1])
    assert lender.returncode == 1


@pytest.mark.parametrize("scheduler", ["slurm", "sagemaker"])
def test_one_command_on_three_hosts_trains_on_two_and_lends_the_third(network, tmp_path, scheduler):
    (tmp_path / "data.py").symlink_to(EXAMPLES / "data.py")
    if scheduler == "slurm":
        hosts = [network.host(f"n{at + 1}", **slurm(at, 3)) for at in range(3)]
        options = ["--train-hosts", 2]
    else:
        groups = {"gpu": ["algo-1", "algo-2"], "cpu": ["algo-3"]}
        names = [*groups["gpu"], *groups["cpu"]]
        hosts = [network.host(n, **sagemaker_groups(n, ["gpu"], **groups)) for n in names]
        options = []
    command = ["launch", *options, "--lend", "data:build", EXAMPLES / "train.py", "--epochs", 6]
    leader, other, lender = [host.potluck(*command) for host in hosts]
    assert any("lending" in line and "to feed 'points'" in line for line in lender.stderr)
    assert finish(leader).count("512 samples") == 6
    finish(other)
