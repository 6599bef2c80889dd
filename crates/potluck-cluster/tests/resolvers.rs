//! SageMaker's cases and the union are tested through Python.

use potluck_cluster::{Cluster, Environment, Resolver};
use potluck_core::Result;

/// Rank 3 of a torchrun whose master is not the scheduler's first host.
const TORCHRUN: &str =
    "MASTER_ADDR=elsewhere RANK=3 LOCAL_RANK=1 GROUP_RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2";

fn resolve(hostname: &str, variables: &str) -> Result<Cluster> {
    let mut environment = Environment::new(hostname).with("SAGEMAKER_BASE_DIR", "/dev/null");
    for (name, value) in variables.split_whitespace().map(|word| word.split_once('=').unwrap()) {
        environment = environment.with(name, value);
    }
    Resolver::detect_in(&environment).resolve_in(&environment)
}

/// The hosts, with `*` after this one and brackets around those that lend.
fn hosts(hostname: &str, variables: &str) -> String {
    let cluster = resolve(hostname, variables).unwrap();
    let names = cluster.hosts.iter().enumerate().map(|(at, host)| {
        let name = host.name.clone() + if cluster.this_host == Some(at) { "*" } else { "" };
        if host.trains { name } else { format!("({name})") }
    });
    names.chain((0..cluster.unnamed_hosts).map(|_| "?".into())).collect::<Vec<_>>().join(" ")
}

fn master(variables: &str) -> String {
    resolve("", variables).unwrap().config.master().unwrap()
}

#[test]
fn slurm_prefers_the_step_and_then_the_job() {
    assert_eq!(hosts("b.example", "SLURM_NODELIST=a,b,a"), "a b*");
    assert_eq!(hosts("", "SLURM_NODELIST=a SLURM_JOB_NODELIST=c,b SLURM_NODEID=1"), "c b*");
    assert_eq!(hosts("", "SLURM_JOB_NODELIST=a,b SLURM_STEP_NODELIST=b SLURMD_NODENAME=b"), "b*");
}

// These are the variables that Slurm 22.05 sets for such a job.
#[test]
fn a_heterogeneous_slurm_job_keeps_its_order() {
    for kind in ["HET", "PACK"] {
        let job = format!(
            "SLURM_JOB_NODELIST_{kind}_GROUP_0=gpu[1-2] SLURM_JOB_NODELIST_{kind}_GROUP_1=cpu[1-2]"
        );
        let whole = format!("{job} SLURM_STEP_NODELIST=cpu[1-2],gpu[1-2]");
        assert_eq!(hosts("", &format!("{whole} SLURMD_NODENAME=cpu1")), "gpu1 gpu2 cpu1* cpu2");
        assert_eq!(hosts("", &format!("{whole} SLURM_NODEID=1")), "gpu1 gpu2* cpu1 cpu2");
        assert_eq!(hosts("", &format!("{job} SLURM_STEP_NODELIST=cpu[1-2]")), "cpu1 cpu2");

        let uneven =
            format!("{job} SLURM_STEP_NODELIST=cpu1,gpu[1-2] SLURM_STEP_TASKS_PER_NODE=1,2,1");
        let tasks = resolve("", &uneven).unwrap().config.cluster.jobs()["worker"].join(" ");
        assert_eq!(tasks, "gpu1:2223 gpu1:2224 gpu2:2223 cpu1:2223");
        assert_eq!(master(&format!("{uneven} SLURM_PROCID=3")), "cpu1:2223");
    }
}

#[test]
fn slurm_has_a_port_for_each_task() {
    let job = "SLURM_JOB_NODELIST=a,b,c,d SLURM_TASKS_PER_NODE=2(x3),1";
    let cluster = resolve("", job).unwrap();
    let tasks = "a:2223 a:2224 b:2223 b:2224 c:2223 c:2224 d:2223";
    assert_eq!(cluster.config.cluster.jobs()["worker"].join(" "), tasks);
    assert!(!cluster.several_per_host);
    assert_eq!(master(&format!("{job} SLURM_PROCID=3")), "b:2224");
    let cyclic = "SLURM_PROCID=4 SLURM_NODEID=0 SLURM_LOCALID=1";
    assert_eq!(master(&format!("{job} {cyclic}")), "a:2224");
}

#[test]
fn under_srun_and_torchrun_the_task_is_torchruns() {
    let step = "SLURM_STEP_NODELIST=a,b SLURM_NODEID=1 SLURM_PROCID=1 SLURM_LOCALID=0";
    let config = resolve("", &format!("{step} {TORCHRUN}")).unwrap().config;
    assert_eq!((config.task.index, config.master().unwrap().as_str()), (Some(3), "b:2224"));
}

#[test]
fn an_indexed_job() {
    let job = "JOB_COMPLETION_INDEX=1 POTLUCK_NUM_HOSTS=2";
    assert_eq!(hosts("my-job-1", job), "my-job-0.my-job my-job-1.my-job*");
    assert_eq!(hosts("j-1.x.svc", &format!("{job} POTLUCK_SUBDOMAIN=x")), "j-0.x j-1.x*");
}

#[test]
fn a_job_set_keeps_the_order_of_its_jobs() {
    let set = "JOB_COMPLETION_INDEX=0 POTLUCK_JOBSET_JOBS=pu=2,c-pu=2x1 POTLUCK_TRAIN_HOSTS=pu";
    assert_eq!(hosts("s-c-pu-1-0", set), "s-pu-0-0.s s-pu-0-1.s (s-c-pu-0-0.s) (s-c-pu-1-0.s*)");
}

#[test]
fn a_pytorch_job() {
    let job = "PET_NNODES=3 PET_NODE_RANK=2 RANK=2 WORLD_SIZE=24 MASTER_ADDR=";
    assert_eq!(hosts("", &format!("{job}j-master-0")), "j-master-0 j-worker-0 j-worker-1*");
    assert_eq!(hosts("", &format!("{job}j-node-0-0.j")), "j-node-0-0.j j-node-0-1.j j-node-0-2.j*");
    assert_eq!(hosts("", &format!("{job}10.0.0.1")), "10.0.0.1 ? ?");
    let old = "PET_NNODES=2 PET_NODE_RANK=0 MASTER_ADDR=localhost";
    assert_eq!(hosts("j-master-0", old), "j-master-0* j-worker-0");
    let elastic = "PET_NNODES=1:2 PET_RDZV_ENDPOINT=j-worker-0:23456";
    assert_eq!(hosts("j-worker-1", elastic), "j-worker-0 j-worker-1*");
}

#[test]
fn tf_config_puts_the_chief_first() {
    let jobs = r#"TF_CONFIG={"cluster":{"ps":["p:1"],"worker":["w:1","c:2"],"chief":["c:1"]}"#;
    let worker = format!(r#"{jobs},"task":{{"type":"worker","index":0}},"rpc_layer":"grpc"}}"#);
    assert_eq!((hosts("", &worker), master(&worker)), ("c w* (p)".into(), "grpc://w:1".into()));
    let evaluator = format!(r#"{jobs},"task":{{"type":"evaluator","index":0}}}}"#);
    assert_eq!(hosts("", &evaluator), "c w (p)");
    assert_eq!(hosts("", r#"TF_CONFIG={"cluster":{"any":["a:1","[::1]:1"]}}"#), "a ::1");
    assert_eq!(hosts("", "TF_CONFIG={}"), "localhost*");
}

#[test]
fn torchrun_names_only_its_first_host() {
    assert_eq!(hosts("", TORCHRUN), "elsewhere ?");
    assert_eq!(master(TORCHRUN), "");
    assert_eq!(master(&format!("{TORCHRUN} RANK=1 GROUP_RANK=0")), "elsewhere:2224");
    assert_eq!(hosts("j-1", &format!("{TORCHRUN} JOB_COMPLETION_INDEX=1")), "elsewhere ?");
    let alone = format!("{TORCHRUN} LOCAL_WORLD_SIZE=4 GROUP_RANK=0");
    assert_eq!(hosts("", &alone), hosts("", ""));
}

#[test]
fn every_host_has_the_same_leader_inside_and_outside_torchrun() {
    for (job, leader) in [
        (r#"SM_HOSTS=["j-1","j-0"] SM_CURRENT_HOST=j-#"#, "j-0"),
        ("SLURM_JOB_NODELIST=j-[1,0] SLURM_NODEID=#", "j-1"),
        ("SLURM_JOB_NODELIST=j-[0-1] POTLUCK_TRAIN_HOSTS=J-1", "j-1"),
        ("JOB_COMPLETION_INDEX=# POTLUCK_NUM_HOSTS=2 POTLUCK_TRAIN_HOSTS=j-1", "j-1.j"),
        ("PET_NNODES=2 PET_NODE_RANK=# PET_MASTER_ADDR=j-0", "j-0"),
        ("PET_NNODES=1:2 PET_RDZV_ENDPOINT=j-0:1", "j-0"),
        (
            r#"TF_CONFIG={"cluster":{"worker":["j-1:1"],"ps":["p:1","p:2"]},"task":{"type":"ps","index":#}}"#,
            "j-1",
        ),
    ] {
        for (at, torchrun) in [("0", ""), ("1", ""), ("0", TORCHRUN), ("1", TORCHRUN)] {
            let variables = format!("{} {torchrun}", job.replace('#', at));
            let cluster = resolve(&format!("j-{at}"), &variables).unwrap();
            assert_eq!(cluster.leader(), Ok(leader), "{variables}");
        }
    }
}

#[test]
fn an_error_names_its_cause() {
    for (variables, cause) in [
        ("SLURM_NODELIST=a;b", r#"SLURM_NODELIST: "a;b" is not a host"#),
        ("SLURM_NODELIST=a SLURM_JOB_NODELIST_HET_GROUP_0=a[", "HET_GROUP_0: the node list"),
        ("SLURM_NODELIST=a SLURM_NODEID=-1", r#"SLURM_NODEID: "-1" is not a number"#),
        ("SLURM_NODELIST=a SLURM_TASKS_PER_NODE=1(x2)", "does not describe 1 nodes"),
        ("SLURM_NODELIST=a SLURM_TASKS_PER_NODE=65000", "do not fit after the port 2223"),
        ("SLURM_NODELIST=a POTLUCK_TRAIN_HOSTS=0", "POTLUCK_TRAIN_HOSTS: 0 hosts cannot train"),
        ("SLURM_NODELIST=a POTLUCK_TRAIN_HOSTS=,", "no host or group is named"),
        ("JOB_COMPLETION_INDEX=1", "set POTLUCK_NUM_HOSTS"),
        ("JOB_COMPLETION_INDEX=1 POTLUCK_NUM_HOSTS=1", "POTLUCK_NUM_HOSTS is only 1"),
        ("JOB_COMPLETION_INDEX=0 POTLUCK_NUM_HOSTS=2", r#""s-a-0-1" is not <job>-0"#),
        ("JOB_COMPLETION_INDEX=1 POTLUCK_NUM_HOSTS=9999999", "from 0 to 1048576"),
        ("POTLUCK_JOBSET_JOBS=a=1", r#"the pod "s-a-0-1" is not among"#),
        ("POTLUCK_JOBSET_JOBS=a=9999x9999", "at most 1048576 hosts"),
        ("PET_NNODES=2 PET_NODE_RANK=0", "MASTER_ADDR is not set"),
        ("TF_CONFIG={", "TF_CONFIG: not the JSON"),
        (r#"TF_CONFIG={"cluster":{"w":["a:1"]},"task":{"type":"w","index":1}}"#, "no task 1"),
        (r#"TF_CONFIG={"cluster":{"w":["a:1"]},"task":{"type":"W"}}"#, r#""W" names no job"#),
        (&format!("{TORCHRUN} POTLUCK_TRAIN_HOSTS=1"), "not every host is named"),
    ] {
        let message = resolve("s-a-0-1", variables).unwrap_err().message;
        assert!(message.contains(cause), "{variables}: {message}");
    }
}
