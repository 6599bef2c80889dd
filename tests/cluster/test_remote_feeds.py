"""One feed on three hosts. No address is typed: each host reads its scheduler's variables."""

import os
import signal
import sys

import pytest
from hosts import finish
from simulated import sagemaker, slurm

from harness import TrainerError, assert_nothing_left, stretched, wait_until
from samples import assert_exact, calls

pytestmark = pytest.mark.slow

CUT_OFF = "using its own workers until it can"
READ_WITH_PYARROW = """
import os, sys
import numpy as np
from pyarrow import flight

client = flight.connect("grpc://n1:29600")
token = flight.FlightCallOptions(headers=[(b"authorization", b"Bearer " + sys.argv[1].encode())])
[info] = client.list_flights(options=token)
table = client.do_get(info.endpoints[0].ticket, token).read_all()
indices, copies = table["0"].to_numpy(), table["1"].to_numpy()
payload = table["2"].combine_chunks().to_numpy_ndarray()
assert (indices + copies == payload.T).all()
assert sorted(indices) == list(range(info.total_records))
print(info.descriptor.path[0].decode(), payload.shape)
"""


@pytest.fixture(params=["slurm", "sagemaker"])
def either_scheduler(request, network):
    if request.param == "slurm":
        return [network.host(f"n{at + 1}", **slurm(at, 3)) for at in range(3)]
    names = ["algo-1", "algo-2", "algo-3"]
    return [network.host(name, **sagemaker(name, names)) for name in names]


def joined(host, dataset, **options):
    trainer = host.trainer(dataset, **options)
    trainer.read()
    assert "joined feed" in trainer.log() and CUT_OFF not in trainer.log()
    return trainer


def assert_all_exact(trainers, total, length=200):
    for trainer in trainers:
        trainer.finish_in_background(total)
    for trainer in trainers:
        assert_exact(trainer.answer(), length)


def test_three_hosts_share_the_work_and_leave_nothing(either_scheduler, tmp_path):
    dataset = {"length": 400, "folder": str(tmp_path), "delay": 0.001}
    leader, second, third = either_scheduler
    # The others are first, and must keep trying until the leader is there.
    trainers = [
        third.trainer(dataset, batch_size=5, collate_fn="stack_and_scribble").read_in_background(),
        second.trainer(dataset, num_workers=0).read_in_background(),
    ]
    wait_until(lambda: second.servers("Relay") and third.servers("Relay"))
    trainers.append(leader.trainer(dataset).read_in_background())
    for trainer in trainers:
        trainer.answer()
    assert_all_exact(trainers, 3, 400)
    assert calls(tmp_path) < 1.3 * 3 * 400
    assert [host.open_ports() for host in either_scheduler] == [{29600}, set(), set()]
    assert len(leader.feeds()[0]["trainers"]) == 3
    for trainer in trainers:
        trainer.quit()
    assert_nothing_left()


def test_large_blocks_stay_whole_when_the_trainer_that_asked_for_them_dies(hosts):
    dataset = {"length": 96, "width": 70_001}
    local, *remote = (
        joined(host, dataset, window="16MiB") for host in (hosts[0], hosts[1], hosts[1])
    )
    for trainer in (local, *remote):
        trainer.finish_in_background(3)
    remote[0].answer()
    remote[0].finish_in_background(1000)
    for trainer in (local, remote[1]):
        trainer.finish_in_background(6)
    remote[0].kill()
    assert_all_exact([local, remote[1]], 6, 96)
    assert "hub was lost" not in remote[1].log()


def test_passes_stay_exact_through_a_partition_and_a_restarted_hub(either_scheduler):
    endpoint = f"auto,read_timeout={stretched(1)}"
    trainers = [joined(host, {}, endpoint=endpoint) for host in either_scheduler]
    leader, _, third = either_scheduler

    third.cut()
    assert_all_exact(trainers, 2)
    assert CUT_OFF in trainers[2].log()
    third.mend()
    wait_until(lambda: trainers[2].read() or trainers[2].log().count("joined feed") == 2)

    os.kill(leader.feeds()[0]["hub_pid"], signal.SIGKILL)
    assert_all_exact(trainers, len(trainers[2].passes()) + 2)
    wait_until(lambda: [len(feed["trainers"]) for feed in leader.feeds()] == [3])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
@pytest.mark.parametrize("role", ["Gateway", "Relay", "hub"])
def test_any_server_may_die_or_stop(hosts, role, number):
    leader, other = hosts[:2]
    endpoint = f"auto,read_timeout={stretched(1)}"
    trainers = [joined(host, {}, endpoint=endpoint) for host in (leader, other)]
    found = [server.pid for host in hosts for server in host.servers(role)]
    [victim] = found or [leader.feeds()[0]["hub_pid"]]
    os.kill(victim, number)
    assert_all_exact(trainers[::-1], 3)
    wait_until(lambda: [len(feed["trainers"]) for feed in leader.feeds()] == [2])
    for trainer in trainers:
        trainer.quit()
    assert_nothing_left()


def test_a_trainer_that_never_reaches_the_hub_works_alone_and_says_so(hosts):
    trainer = hosts[1].trainer({}, endpoint="auto,join_timeout=1")
    assert_exact(trainer.finish(2), 200)
    assert "cannot reach feed 'test' at n1:29600" in trainer.log() and CUT_OFF in trainer.log()


def test_the_feed_outlives_the_trainer_on_its_host(hosts):
    first, *others = [joined(host, {}) for host in hosts]
    first.kill()
    assert_all_exact(others, 3)
    assert len(hosts[0].feeds()[0]["trainers"]) == 2


def test_a_block_crosses_once_for_all_trainers_of_a_host(hosts):
    dataset = {"length": 400, "width": 8192}
    leader = joined(hosts[0], dataset)
    trainers = [joined(hosts[1], dataset, num_workers=0) for _ in range(3)]
    assert_all_exact([*trainers, leader], 2, 400)
    one_trainer = 2 * 400 * 8192 * 8
    assert one_trainer < hosts[1].received_bytes() < 1.3 * one_trainer


def test_seeded_bytes_are_the_same_on_every_host_and_alone(hosts, start):
    alone = start({}, seed=5, share=None).finish(2)
    for trainer in [joined(host, {}, seed=5) for host in hosts[:2]]:
        assert trainer.finish(2) == alone


def test_another_pipeline_never_mixes(hosts):
    trainers = [joined(hosts[0], {"width": 4}), joined(hosts[1], {"width": 5})]
    assert_all_exact(trainers, 1)
    assert [len(feed["trainers"]) for feed in hosts[0].feeds()] == [1, 1]


@pytest.mark.parametrize(
    ("trap", "message"), [("raise", "no such sample: 17"), ("crash", r"dataset\[17\] killed")]
)
def test_a_remote_worker_names_the_sample_that_fails(hosts, trap, message):
    joined(hosts[0], {})
    with pytest.raises(TrainerError, match=message):
        hosts[1].trainer({"traps": {17: trap}}).finish()


def test_a_stock_pyarrow_client_reads_an_exact_pass(hosts):
    joined(hosts[0], {})
    read = [sys.executable, "-c", READ_WITH_PYARROW]
    assert finish(hosts[1].start(*read, hosts[1].variables["POTLUCK_TOKEN"])) == "test (200, 16)\n"
    assert "FlightUnauthenticatedError" in hosts[1].start(*read, "a-guess").communicate()[1]
