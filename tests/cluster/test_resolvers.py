import json

import pytest
from simulated import potluck, resource_config, sagemaker, sagemaker_groups, slurm, torchrun

from potluck import cluster
from potluck.cluster import ClusterSpec, SageMakerResolver, SlurmResolver, UnionResolver, detect
from potluck.errors import InvalidArgument

JOBS = {"ps": ["p:1"], "worker": ["b:2", "a:1", "[::1]:3"], "none": []}


def test_a_spec_converts_without_loss():
    spec = ClusterSpec(JOBS)
    assert spec.as_dict() == JOBS
    assert ClusterSpec(spec) == spec == ClusterSpec.from_tf_config(spec.to_tf_config())
    assert spec != ClusterSpec({**JOBS, "worker": sorted(JOBS["worker"])})
    task = {"type": "worker", "index": 0}
    written = json.loads(spec.to_tf_config("worker", 0, "grpc"))
    assert written == {"cluster": JOBS, "task": task, "rpc_layer": "grpc"}
    spec.as_dict()["ps"].clear()
    assert spec.as_dict() == JOBS


@pytest.mark.parametrize("jobs", [None, {"w": "a:1"}, {"w": [1]}, {"w": [""]}, {"w": ["a:b"]}])
def test_bad_specs(jobs):
    with pytest.raises(InvalidArgument):
        ClusterSpec(jobs)


def test_sagemaker_is_read_at_each_use(variables):
    resolver = SageMakerResolver()
    variables(**sagemaker("algo-1"))
    assert resolver.cluster_spec().as_dict() == {"worker": ["algo-1:2223", "algo-2:2223"]}
    assert resolver.master() == "algo-1:2223"
    variables(**sagemaker("algo-2"))
    assert resolver.master() == resolver.master("worker", 1) == "algo-2:2223"
    assert (resolver.task_type, resolver.task_id, resolver.rpc_layer) == ("worker", 1, None)
    assert resolver.leader() == "algo-1"
    variables(**sagemaker("algo-2", ["algo-2", "algo-10", "algo-1"]))
    assert resolver.hosts() == ["algo-1", "algo-10", "algo-2"]


def test_a_call_wins_over_a_setting_and_that_over_the_environment(variables):
    variables(**sagemaker("algo-1"))
    assert SageMakerResolver(rpc_layer="grpc").master() == "grpc://algo-1:2223"
    resolver = SageMakerResolver(task_type="ps", task_id=0)
    resolver.task_type, resolver.task_id, resolver.rpc_layer = "worker", 1, "test"
    assert resolver.master() == "test://algo-2:2223"
    assert (resolver.task_type, resolver.task_id, resolver.rpc_layer) == ("worker", 1, "test")
    assert resolver.master("worker", 0, "grpc") == "grpc://algo-1:2223"
    variables(**sagemaker("algo-2"))
    assert SageMakerResolver(task_id=0).task_id == 0
    assert SageMakerResolver(80, task_id=0).master() == "algo-1:80"


@pytest.mark.parametrize(
    "values",
    [
        {"SM_HOSTS": "", "SM_CURRENT_HOST": ""},
        sagemaker("algo-1", ["algo-1"]),
        sagemaker(""),
        sagemaker("algo-3"),
    ],
)
def test_a_task_that_is_alone_or_unknown_has_no_master(variables, values):
    variables(**values)
    assert SageMakerResolver().master() == ""


@pytest.mark.parametrize(
    ("values", "blamed"),
    [
        ({"SM_CURRENT_HOST": "a"}, "SM_HOSTS is not set"),
        ({"SM_HOSTS": '["a"]'}, "SM_CURRENT_HOST is not set"),
        ({"SM_HOSTS": "a,b", "SM_CURRENT_HOST": "a"}, "SM_HOSTS: not the JSON"),
        (sagemaker("a", ["a", "b; c"]), 'SM_HOSTS: "b; c" is not a host'),
        (sagemaker("a", []), "no host that trains is in SM_HOSTS"),
        (sagemaker_groups("a", ["gpu"], cpu=["a"]), 'GROUPS: the job has no host or group "gpu"'),
    ],
)
def test_a_bad_variable_is_named(variables, values, blamed):
    variables(**values)
    with pytest.raises(InvalidArgument, match=blamed):
        SageMakerResolver().leader()


def test_bad_arguments(variables):
    variables(**sagemaker("algo-1"))
    with pytest.raises(InvalidArgument, match='no task 2 in a job "worker"'):
        SageMakerResolver().master("worker", 2)
    with pytest.raises(InvalidArgument, match="-1"):
        SageMakerResolver(task_id=-1)
    with pytest.raises(InvalidArgument, match="70000"):
        SageMakerResolver(port=70000)


def test_the_leader_is_the_first_host_of_the_training_groups(variables):
    variables(**sagemaker_groups("algo-1", ["gpu"], cpu=["algo-1"], gpu=["algo-3", "algo-2"]))
    assert (detect().leader(), detect().master()) == ("algo-2", "algo-1:2223")


def test_a_plain_container_has_only_the_file(tmp_path, variables):
    path = resource_config(tmp_path, "algo-2", cpu=["algo-1"], gpu=["algo-2"])
    assert (detect().leader(), detect().master()) == ("algo-1", "algo-2:2223")
    variables(POTLUCK_TRAIN_HOSTS="gpu", SM_CURRENT_HOST="algo-1")
    assert (detect().leader(), detect().master()) == ("algo-2", "algo-1:2223")

    moved = path.rename(tmp_path / "moved.json")
    assert SageMakerResolver(resource_config=moved).leader() == "algo-2"
    moved.write_text("{")
    with pytest.raises(InvalidArgument, match=r"moved\.json: not the JSON"):
        SageMakerResolver(resource_config=moved).leader()


@pytest.mark.parametrize(
    ("values", "kind", "leader"),
    [
        ({}, cluster.LocalResolver, "localhost"),
        (sagemaker("algo-2"), SageMakerResolver, "algo-1"),
        (slurm(1), SlurmResolver, "n1"),
        ({"PET_NNODES": 2, "PET_MASTER_ADDR": "m"}, cluster.KubernetesResolver, "m"),
        ({"TF_CONFIG": json.dumps({"cluster": JOBS})}, cluster.TFConfigResolver, "b"),
        (torchrun(1, 0, "first"), cluster.TorchrunResolver, "first"),
    ],
)
def test_detect(variables, values, kind, leader):
    variables(**values)
    assert (type(detect()), detect().leader()) == (kind, leader)


def test_a_union_joins_jobs_in_order(variables):
    variables(**sagemaker("elsewhere"), **slurm(1), TF_CONFIG='{"cluster": {"ps": ["n1:9"]}}')
    union = UnionResolver(SageMakerResolver(1), SlurmResolver(2), cluster.TFConfigResolver())
    workers = ["algo-1:1", "algo-2:1", "n1:2", "n2:2"]
    assert union.cluster_spec().as_dict() == {"ps": ["n1:9"], "worker": workers}
    assert union.hosts() == ["algo-1", "algo-2", "n1", "n2"]
    assert (union.leader(), union.task_id, union.master()) == ("algo-1", 3, "n2:2")
    assert union.master("ps", 0, "grpc") == "grpc://n1:9"
    assert UnionResolver(SageMakerResolver(task_id=1), SlurmResolver()).master() == "algo-2:2223"
    with pytest.raises(InvalidArgument, match="one resolver or more"):
        UnionResolver()


def test_the_command_shows_what_it_found_and_where():
    values = sagemaker_groups("algo-1", ["gpu"], cpu=["algo-1"], gpu=["algo-2"])
    assert [
        " ".join(line.split()) for line in potluck("cluster", **values).stdout.splitlines()
    ] == [
        "SageMaker, from SM_HOSTS, SM_DISTRIBUTION_INSTANCE_GROUPS",
        'The endpoint "auto" is algo-2:29600.',
        "host group role",
        "algo-1 cpu lends this host",
        "algo-2 gpu trains leader",
    ]
    found = json.loads(potluck("cluster", "--json", **values).stdout)
    assert (found["source"], found["leader"], found["this_host"]) == ("SageMaker", "algo-2", 0)
    assert found["hosts"][0] == {"name": "algo-1", "group": "cpu", "trains": False}
    assert json.loads(potluck("cluster", "--tf-config", "--port", 5, **values).stdout) == {
        "cluster": {"worker": ["algo-1:5", "algo-2:5"]},
        "task": {"type": "worker", "index": 0},
    }


def test_the_command_with_little_or_wrong_to_show():
    assert "No scheduler was found" in potluck("cluster").stdout
    assert "(1 not named)" in potluck("cluster", **torchrun(1, 0, "first")).stdout
    config = json.dumps({"cluster": {"\x1b[2J": ["a:1"]}})
    assert r"\u{1b}[2J" in potluck("cluster", TF_CONFIG=config).stdout
    failed = potluck("cluster", SLURM_JOB_NODELIST="n[3-1]")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert 'SLURM_JOB_NODELIST: the node list "n[3-1]"' in failed.stderr
