import json
import os
import re

import pytest
from simulated import potluck, sagemaker, sagemaker_groups, slurm, torchrun, words_of

pytestmark = pytest.mark.slow

TORCHRUN = "-m potluck._commands.exit_status torch.distributed.run"
TOKEN = {"POTLUCK_TOKEN": "s3cret" * 3}
LEND = "--lend", "data:build"


def plan(*arguments, **variables):
    done = potluck("launch", "--dry-run", *arguments, **variables)
    assert done.returncode == 0, done.stderr
    assert "s3cret" not in done.stdout + done.stderr
    return words_of(done.stdout)


def static(nodes, rank, address):
    options = f"--nnodes {nodes} --node-rank {rank} --rdzv-endpoint {address}"
    return f"{TORCHRUN} --rdzv-backend static {options} -- train.py"


def test_hosts_that_all_train_get_no_endpoint():
    assert plan("train.py", **sagemaker("algo-2")) == ({}, static(2, 1, "algo-1:29500"))
    assert plan(*LEND, "train.py", **slurm(0)) == ({}, static(2, 0, "n1:29500"))


def test_the_master_port():
    assert plan("train.py", **slurm(0), MASTER_PORT="5")[1] == static(2, 0, "n1:5")
    command = plan("--master-port", 6, "train.py", **slurm(0), MASTER_PORT="5")[1]
    assert command == static(2, 0, "n1:6")


def ports(*arguments, **variables):
    """torchrun's port and the feeds', in a Slurm step whose last host lends."""
    options = "--train-hosts", 2, *LEND, *arguments, "train.py"
    variables, command = plan(*options, **slurm(0, 3) | TOKEN | variables)
    return re.search(r"n1:(\d+)", command)[1], variables["POTLUCK_ENDPOINT"].removeprefix("n1:")


def test_slurm_steps_on_the_same_nodes_get_different_ports():
    steps = [("7", "0"), ("7", "1"), ("8", "0"), ("67108863", "4294967290")]
    taken = [port for job, step in steps for port in ports(SLURM_JOB_ID=job, SLURM_STEP_ID=step)]
    assert len(set(taken)) == 8
    assert all(20000 <= int(port) <= 28985 for port in taken)


def test_a_steps_hosts_and_its_script_agree_on_the_feeds_port():
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "1"}
    options = "--train-hosts", 2, *LEND, "train.py"
    first, *others = [plan(*options, **slurm(at, 3) | step | TOKEN)[0] for at in range(3)]
    assert others == [first, first]
    found = json.loads(potluck("cluster", "--json", **slurm(0, 3) | step | first).stdout)
    assert found["endpoint"] == first["POTLUCK_ENDPOINT"] != "n1:29600"


def test_ports_that_the_user_chose_win_over_a_steps():
    assert ports(SLURM_JOB_ID="7", MASTER_PORT="5", POTLUCK_AUTO_PORT="6") == ("5", "6")
    assert ports("--master-port", 5, "--endpoint", "n1:6", SLURM_JOB_ID="7") == ("5", "6")
    variables, _ = plan("--endpoint", "auto", "train.py", **slurm(0) | TOKEN, SLURM_JOB_ID="7")
    assert variables == {"POTLUCK_ENDPOINT": "n1:29600"}


def test_one_process_for_each_cpu_that_the_job_may_use():
    one_cpu = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    _, command = plan("--nproc-per-node", "CPU", "train.py", prefix=one_cpu)
    assert "--nproc-per-node 1 " in command


def test_a_sagemaker_group_lends():
    def on(host):
        values = sagemaker_groups(host, ["gpu"], cpu=["algo-1"], gpu=["algo-2", "algo-3"])
        return plan(*LEND, "--workers", 8, "train.py", **values, **TOKEN)

    endpoint = {"POTLUCK_ENDPOINT": "algo-2:29600"}
    assert on("algo-1") == (endpoint, "-m potluck lend data:build --workers 8")
    assert on("algo-2") == (endpoint, static(2, 0, "algo-2:29500"))
    assert on("algo-3") == (endpoint, static(2, 1, "algo-2:29500"))


def test_the_choice_of_training_hosts_reaches_the_script():
    options = "--train-hosts", "n[2,4]", *LEND
    variables = {"POTLUCK_TRAIN_HOSTS": "n[2,4]", "POTLUCK_ENDPOINT": "n2:29600"}
    assert plan(*options, "train.py", **slurm(3, 4), **TOKEN) == (
        variables,
        static(2, 1, "n2:29500"),
    )
    lent, command = plan(*options, "src/train.py", **slurm(2, 4), **TOKEN)
    assert lent.pop("PYTHONPATH").split(":")[0] == "src"
    assert (lent, command) == (variables, "-m potluck lend data:build")


def test_a_pytorch_job():
    job = {"PET_NNODES": "3", "PET_NODE_RANK": "2", "MASTER_ADDR": "m", "MASTER_PORT": "23456"}
    assert plan("train.py", **job, RANK="2", WORLD_SIZE="24")[1] == static(3, 2, "m:23456")
    elastic = {"PET_NNODES": "1:3", "PET_RDZV_ENDPOINT": "job-worker-0:23456"}
    assert plan("train.py", **elastic)[1] == f"{TORCHRUN} -- train.py"


@pytest.mark.parametrize(
    ("option", "inherited", "expected"),
    [
        ("AUTO", "", "n1:29600"),
        ("auto,is_host=no", "", "n1:29600,is_host=no"),
        ("::1", "", "[::1]:29600"),
        ("other:1", "mine:2", "other:1"),
        ("auto", "mine:2", None),
    ],
)
def test_endpoints(option, inherited, expected):
    values = slurm(1) | TOKEN | {"POTLUCK_ENDPOINT": inherited}
    assert plan("--endpoint", option, "train.py", **values)[0].get("POTLUCK_ENDPOINT") == expected


def test_lenders_keep_the_endpoint_that_the_user_set():
    values = slurm(1) | TOKEN | {"POTLUCK_ENDPOINT": "mine:2", "POTLUCK_TRAIN_HOSTS": "1"}
    assert plan(*LEND, "train.py", **values) == ({}, "-m potluck lend data:build")


def test_a_token_file(tmp_path):
    path = tmp_path / "token"
    for why in ["No such file", "must be 16 to"]:
        failed = potluck("launch", "--endpoint", "auto", "train.py", POTLUCK_TOKEN_FILE=str(path))
        assert failed.returncode == 1 and why in failed.stderr and "s3cret" not in failed.stderr
        path.write_text("s3cret")
    path.write_text("s3cret" * 3 + "\n")
    variables, _ = plan("--endpoint", "auto", "train.py", POTLUCK_TOKEN_FILE=str(path))
    assert variables == {"POTLUCK_ENDPOINT": "localhost:29600"}


def test_what_follows_the_script_is_its_own_and_stays_text():
    _, command = plan("--max-restarts", 2, "-m", "my train", "--help", "--lend", "$(id)", "")
    assert command.endswith("--max-restarts 2 --module -- 'my train' --help --lend '$(id)' ''")


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--train-hosts", 1, *LEND], slurm(0), "set POTLUCK_TOKEN"),
        (["--endpoint", "auto"], {"POTLUCK_TOKEN": ""}, "set POTLUCK_TOKEN"),
        ([], {"POTLUCK_ENDPOINT": "mine:2"}, "set POTLUCK_TOKEN"),
        (["--train-hosts", 1], slurm(0), "--lend MODULE:FUNCTION"),
        (["--train-hosts", 3], slurm(0), "3 hosts cannot train in a job of 2"),
        (["--train-hosts", "gpu"], slurm(0), 'no host or group "gpu"'),
        (["--lend", "data"], {}, "MODULE:FUNCTION"),
        (["--endpoint", "http://a"], TOKEN, 'endpoint "http://a"'),
        (["--endpoint", ""], TOKEN, "needs auto or a host"),
        ([], sagemaker("algo-3"), "not among those in SM_HOSTS"),
        ([], slurm(0) | {"SLURM_STEP_TASKS_PER_NODE": "1,2"}, "once on each host"),
        ([], slurm(0) | {"MASTER_PORT": "x"}, 'MASTER_PORT is "x"'),
        ([], slurm(0) | {"SLURM_JOB_ID": "x"}, 'SLURM_JOB_ID is "x"'),
        (["--endpoint", "auto"], TOKEN | {"POTLUCK_AUTO_PORT": "0"}, 'AUTO_PORT is "0"'),
        ([], torchrun(0, 0, "m"), "cannot run inside it"),
    ],
)
def test_mistakes(arguments, variables, message):
    failed = potluck("launch", "--dry-run", *arguments, "train.py", **variables)
    assert failed.returncode > 0 and failed.stdout == ""
    assert message in failed.stderr
