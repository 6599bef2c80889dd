"""The job descriptions in examples/cluster, against simulated schedulers."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from hosts import TOKEN, finish
from simulated import potluck, resource_config, slurm, words_of

from harness import require_namespaces

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples/cluster"


def test_train_py_on_two_slurm_nodes(network):
    network.name("n1", "n2")
    hosts = [network.launch(EXAMPLES / "train.py", "--epochs", 2, **slurm(at)) for at in range(2)]
    leader, other = map(finish, hosts)
    first, second = map(float, re.findall(r"512 samples, loss (\S+)", leader))
    assert first > second and other == ""


def check(command, hosts, leader):
    """`hosts` has what sets apart the two that train, and then the one that lends."""
    assert command[:2] == ["potluck", "launch"]
    for rank, host in enumerate(hosts):
        done = potluck("launch", "--dry-run", *command[2:], **host)
        assert done.returncode == 0, done.stderr
        variables, words = words_of(done.stdout)
        assert variables["POTLUCK_ENDPOINT"] == f"{leader}:29600"
        if rank < 2:
            assert f"--nnodes 2 --node-rank {rank} --rdzv-endpoint {leader}:29500" in words
            assert words.endswith("train.py --epochs 3")
        else:
            assert words == "-m potluck lend data:build"
    assert rank == 2


def test_slurm(tmp_path):
    script = EXAMPLES / "slurm.sbatch"
    srun = tmp_path / "srun"
    srun.write_text('#!/bin/sh\necho "$POTLUCK_TOKEN" "$@"')
    srun.chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", script], env=os.environ | path, text=True)
    token, _, *command = shlex.split(output)
    assert len(token) == 64
    nodes = int(re.search(r"^#SBATCH --nodes=(\d+)", script.read_text(), re.M)[1])
    check(command, [slurm(at, nodes) | {"POTLUCK_TOKEN": token} for at in range(nodes)], "n1")


def test_kubernetes():
    require_namespaces("--uts")
    service, job = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
    assert service["spec"]["selector"] == {"job-name": name}
    assert service["metadata"]["name"] == pod["subdomain"]
    [container] = pod["containers"]
    variables = {entry["name"]: entry.get("value", TOKEN) for entry in container["env"]}
    size = int(variables["POTLUCK_NUM_HOSTS"])
    assert size == job["spec"]["completions"] == job["spec"]["parallelism"]
    named = ["unshare", "-ru", "sh", "-c", 'hostname "$0" && exec "$@"']
    hosts = [
        {**variables, "JOB_COMPLETION_INDEX": str(at), "prefix": [*named, f"{name}-{at}"]}
        for at in range(size)
    ]
    check(container["command"] + container["args"], hosts, f"{name}-0.{pod['subdomain']}")


def test_sagemaker(tmp_path):
    job = json.loads((EXAMPLES / "sagemaker.json").read_text())
    names = iter(["algo-1", "algo-2", "algo-3"])
    groups = {
        group["InstanceGroupName"]: [next(names) for _ in range(group["InstanceCount"])]
        for group in job["ResourceConfig"]["InstanceGroups"]
    }
    token = tmp_path / "input/data" / job["InputDataConfig"][0]["ChannelName"] / "token"
    token.parent.mkdir(parents=True)
    token.write_text(TOKEN)
    variables = {
        name: value.replace("/opt/ml", str(tmp_path)) for name, value in job["Environment"].items()
    }
    hosts = []
    for host in groups["trainers"] + groups["lenders"]:
        resource_config(tmp_path / host, host, **groups)
        hosts.append({**variables, "SAGEMAKER_BASE_DIR": str(tmp_path / host)})
    algorithm = job["AlgorithmSpecification"]
    check(algorithm["ContainerEntrypoint"] + algorithm["ContainerArguments"], hosts, "algo-2")
