"""What schedulers tell their hosts."""

import json
import os
import shlex
import subprocess
import sys

POTLUCK = [sys.executable, "-m", "potluck"]


def sagemaker(current, hosts=("algo-1", "algo-2")):
    return {"SM_HOSTS": json.dumps(hosts), "SM_CURRENT_HOST": current}


def sagemaker_groups(current, training, **groups):
    described = {name: {"hosts": hosts} for name, hosts in groups.items()}
    return {
        **sagemaker(current, [host for hosts in groups.values() for host in hosts]),
        "SM_INSTANCE_GROUPS_DICT": json.dumps(described),
        "SM_DISTRIBUTION_INSTANCE_GROUPS": json.dumps(training),
    }


def resource_config(base, current, **groups):
    path = base / "input/config/resourceconfig.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    config = {
        "current_host": current,
        "hosts": [host for hosts in groups.values() for host in hosts],
        "network_interface_name": "eth0",
        "instance_groups": [
            {"instance_group_name": name, "instance_type": "ml.c5.xlarge", "hosts": hosts}
            for name, hosts in groups.items()
        ],
    }
    path.write_text(json.dumps(config))
    return path


def slurm(node, count=2):
    """A step with one task on each of n1, n2, ..., as the one at position `node` sees it."""
    return {
        "SLURM_JOB_NODELIST": f"n[1-{count}]",
        "SLURM_STEP_NODELIST": f"n[1-{count}]",
        "SLURM_STEP_TASKS_PER_NODE": f"1(x{count})",
        "SLURMD_NODENAME": f"n{node + 1}",
        "SLURM_NODEID": str(node),
        "SLURM_PROCID": str(node),
        "SLURM_LOCALID": "0",
    }


def torchrun(node, local_rank, master, nodes=2, per_node=2):
    return {
        "MASTER_ADDR": master,
        "RANK": str(node * per_node + local_rank),
        "LOCAL_RANK": str(local_rank),
        "GROUP_RANK": str(node),
        "WORLD_SIZE": str(nodes * per_node),
        "LOCAL_WORLD_SIZE": str(per_node),
        "TORCHELASTIC_RUN_ID": "none",
    }


def potluck(*arguments, prefix=(), **variables):
    command = [*prefix, *POTLUCK, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def words_of(plan):
    """The variables that a dry run sets, and what it gives Python, as one line."""
    words = shlex.split(plan, comments=True)
    start = words.index(sys.executable)
    return dict(word.split("=", 1) for word in words[:start]), shlex.join(words[start + 1 :])
