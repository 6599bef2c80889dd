"""Real torchrun and gloo. Hosts are names on a private loopback network."""

import json
import signal

import pytest
from hosts import TOKEN, finish
from simulated import sagemaker_groups, slurm

pytestmark = pytest.mark.slow

REPORT = """
import json, os, sys
import torch, torch.distributed as dist
import potluck

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
place = potluck.cluster.detect().leader(), os.getenv("POTLUCK_ENDPOINT"), os.getenv("POTLUCK_TOKEN")
print(json.dumps([dist.get_rank(), total.item(), *place, sys.argv[1:]]))
dist.destroy_process_group()
"""


@pytest.fixture
def script(tmp_path):
    return (tmp_path / "train.py").write_text


def test_the_training_group_of_a_sagemaker_job_meets_once_dns_is_ready(network, script):
    script(REPORT)
    groups = {"cpu": ["algo-1"], "gpu": ["algo-2", "algo-3"]}
    arguments = ["--r", "a b", "--", "-m"]
    hosts = [
        network.launch(
            *["--lend", "data:build", "train.py", *arguments],
            **sagemaker_groups(host, ["gpu"], **groups),
            POTLUCK_TOKEN=TOKEN,
        )
        for host in groups["gpu"]
    ]
    for host in hosts:
        assert any("for the name algo-2 to resolve" in line for line in host.stderr)
    network.name("algo-1", "algo-2", "algo-3")
    assert [json.loads(finish(host)) for host in hosts] == [
        [rank, 3, "algo-2", "algo-2:29600", TOKEN, arguments] for rank in range(2)
    ]


def test_two_slurm_jobs_run_on_the_same_nodes_at_once(network, script):
    script(
        "import os, pathlib, time\n"
        "job, rank = os.environ['SLURM_JOB_ID'], os.environ['RANK']\n"
        "pathlib.Path(f'started-{job}-{rank}').touch()\n"
        "while len(list(pathlib.Path().glob('started-*'))) < 4: time.sleep(0.02)\n"
        "print(job, rank)"
    )
    network.name("n1", "n2")
    places = [(job, node) for job in ("7", "8") for node in range(2)]
    hosts = [network.launch("train.py", **slurm(node), SLURM_JOB_ID=job) for job, node in places]
    assert list(map(finish, hosts)) == [f"{job} {node}\n" for job, node in places]


def test_a_name_that_never_resolves(network):
    host = network.launch("--dns-timeout", 0, "train.py", **slurm(1))
    assert "the name n1 did not resolve" in host.communicate()[1]
    assert host.returncode == 1


@pytest.mark.parametrize(("ending", "status"), [("exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)])
def test_the_status_is_that_of_the_rank_that_failed_first(network, script, ending, status):
    script(f"import os, signal\n{ending} if os.environ['RANK'] == '1' else signal.pause()")
    finish(network.launch("--nproc-per-node", 2, "train.py"), status)


def test_a_restart_on_one_host_with_no_scheduler(network, script):
    script(
        "import os, potluck\n"
        "assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'\n"
        "print(potluck.cluster.detect().leader(), os.getenv('POTLUCK_ENDPOINT'))"
    )
    assert finish(network.launch("--max-restarts", 1, "-m", "train")) == "localhost None\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_script_and_then_ends_the_launcher(network, script, number):
    script(
        "import signal\n"
        f"signal.pthread_sigmask(signal.SIG_BLOCK, [{int(number)}])\n"
        "print('ready')\n"
        f"print(int(signal.sigwait([{int(number)}])))"
    )
    host = network.launch("train.py")
    assert host.stdout.readline() == "ready\n"
    host.send_signal(number)
    assert finish(host, -number) == f"{int(number)}\n"
