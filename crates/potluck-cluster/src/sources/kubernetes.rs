//! Pods have names that follow a pattern, so the size of the job and one name give the rest.

use potluck_core::{Error, Result};

use super::torchrun;
use crate::environment::{number, within};
use crate::rendezvous::{parse_config, parse_endpoint};
use crate::{Cluster, Environment, Host, MAX_TASKS, quoted};

const INDEX: &str = "JOB_COMPLETION_INDEX";
const SIZE: &str = "POTLUCK_NUM_HOSTS";
const JOBS: &str = "POTLUCK_JOBSET_JOBS";
const SUBDOMAIN: &str = "POTLUCK_SUBDOMAIN";
const NODES: &str = "PET_NNODES";
/// torchrun changes only the last of these for its workers.
const MASTERS: [&str; 3] = ["PET_RDZV_ENDPOINT", "PET_MASTER_ADDR", "MASTER_ADDR"];

pub fn is_in(environment: &Environment) -> bool {
    // An Indexed Job with no size is an error, unless torchrun has been told where to meet.
    environment.first_of(&[SIZE, JOBS]).is_some()
        || is_pytorch_job(environment)
        || (environment.get(INDEX).is_some() && !torchrun::is_in(environment))
}

fn is_pytorch_job(environment: &Environment) -> bool {
    environment.get(NODES).is_some()
        && environment.first_of(&[MASTERS[0], MASTERS[1], "PET_NODE_RANK"]).is_some()
}

pub fn read(environment: &Environment, port: u16) -> Result<Cluster> {
    if let Some(jobs) = environment.get(JOBS) {
        let hosts = job_set(environment, jobs).map_err(within(JOBS))?;
        let this_host = position(&hosts, pod(environment));
        Cluster::of_hosts(&[JOBS], hosts, this_host, port)
    } else if environment.get(SIZE).is_none() && is_pytorch_job(environment) {
        pytorch_job(environment, port)
    } else {
        indexed_job(environment, port)
    }
}

fn first_label(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

fn pod(environment: &Environment) -> &str {
    first_label(&environment.hostname)
}

fn position(hosts: &[Host], pod: &str) -> Option<usize> {
    hosts.iter().position(|host| first_label(&host.name) == pod)
}

/// Reads an Indexed Job, whose hosts are named `<job>-<index>.<subdomain>`.
fn indexed_job(environment: &Environment, port: u16) -> Result<Cluster> {
    let index = number(environment.require(INDEX)?).map_err(within(INDEX))?;
    let size = environment.number(SIZE)?.ok_or_else(|| {
        Error::invalid(format!(
            "Kubernetes does not tell a pod the size of its job: set {SIZE} to the Job's \
             completions, or {JOBS} in a JobSet"
        ))
    })?;
    if index >= size {
        return Err(Error::invalid(format!("{INDEX} is {index}, but {SIZE} is only {size}")));
    }
    let job = pod(environment).strip_suffix(&format!("-{index}")).ok_or_else(|| {
        let pod = quoted(pod(environment));
        Error::invalid(format!("{INDEX} is {index}, but the hostname {pod} is not <job>-{index}"))
    })?;
    let subdomain = environment.get(SUBDOMAIN).unwrap_or(job);
    let hosts = (0..size).map(|at| Host::new(&format!("{job}-{at}.{subdomain}"), None));
    let hosts = hosts.collect::<Result<_>>().map_err(within(SUBDOMAIN))?;
    Cluster::of_hosts(&[INDEX, SIZE], hosts, Some(index), port)
}

/// Reads a JobSet, whose hosts are named `<set>-<job>-<jobIndex>-<podIndex>.<subdomain>`. The user
/// gives its size as `job=<replicas>x<pods>,...`.
fn job_set(environment: &Environment, text: &str) -> Result<Vec<Host>> {
    let mut jobs = Vec::new();
    // The jobs are read one at a time, because their order decides the leader.
    for entry in text.split(',') {
        for (job, size) in parse_config(entry)? {
            let (replicas, pods) = size.split_once(['x', 'X']).unwrap_or(("1", &size));
            jobs.push((job, number(replicas)?, number(pods)?));
        }
    }
    let sizes = jobs.iter().map(|&(_, replicas, pods)| replicas.saturating_mul(pods.max(1)));
    if sizes.fold(0, usize::saturating_add) > MAX_TASKS {
        return Err(Error::invalid(format!("a job may have at most {MAX_TASKS} hosts")));
    }

    let pod = pod(environment);
    let set_and_job = pod.rsplitn(3, '-').nth(2).unwrap_or_default();
    let sets = jobs.iter().filter_map(|(job, ..)| set_and_job.strip_suffix(&format!("-{job}")));
    let not_listed = || Error::invalid(format!("the pod {} is not among these", quoted(pod)));
    let set = sets.min_by_key(|set| set.len()).ok_or_else(not_listed)?;
    let subdomain = environment.get(SUBDOMAIN).unwrap_or(set);

    let mut hosts = Vec::new();
    for (job, replicas, pods) in &jobs {
        for (replica, at) in (0..*replicas).flat_map(|it| (0..*pods).map(move |at| (it, at))) {
            hosts.push(Host::new(&format!("{set}-{job}-{replica}-{at}.{subdomain}"), Some(job))?);
        }
    }
    position(&hosts, pod).ok_or_else(not_listed)?;
    Ok(hosts)
}

/// Reads a PyTorchJob, whose hosts are `<job>-master-0` if there is a master, and then
/// `<job>-worker-<index>`.
fn pytorch_job(environment: &Environment, port: u16) -> Result<Cluster> {
    // An elastic job gives `<least>:<most>`.
    let most = |text: &str| number(text.rsplit(':').next().unwrap_or(text));
    let size = environment.parse(NODES, most)?.unwrap_or(1).max(1);
    let variable = environment.first_of(&MASTERS).unwrap_or(MASTERS[2]);
    let master = parse_endpoint(environment.require(variable)?, 0).map_err(within(variable))?.0;
    // Older operators tell the master that it is `localhost`.
    let is_master = master == "localhost" && pod(environment).ends_with("-master-0");
    let master = if is_master { pod(environment) } else { &master };

    let label = first_label(master);
    let domain = &master[label.len()..];
    let others: Vec<_> = if let Some(job) = label.strip_suffix("-master-0") {
        (0..size - 1).map(|at| format!("{job}-worker-{at}{domain}")).collect()
    } else if let Some(stem) = label.strip_suffix("-0") {
        (1..size).map(|at| format!("{stem}-{at}{domain}")).collect()
    } else {
        Vec::new()
    };
    let names = std::iter::once(master).chain(others.iter().map(String::as_str));
    let hosts: Vec<_> = names.map(|name| Host::new(name, None)).collect::<Result<_>>()?;

    // `RANK` counts pods outside torchrun and processes inside it, so it is not used.
    let this_host = position(&hosts, pod(environment)).or(environment.number("PET_NODE_RANK")?);
    let unnamed_hosts = size - hosts.len();
    Ok(Cluster { unnamed_hosts, ..Cluster::of_hosts(&[variable, NODES], hosts, this_host, port)? })
}
