//! The chief comes first, then the workers. Hosts of other jobs, such as `ps`, do not train.

use potluck_core::{Error, Result};

use crate::cluster::keep_first_of_each;
use crate::environment::within;
use crate::rendezvous::parse_endpoint;
use crate::{Cluster, Environment, Host, Task, TfConfig, quoted};

const VARIABLE: &str = "TF_CONFIG";
const TRAINING_JOBS: [&str; 3] = ["chief", "master", "worker"];

pub fn is_in(environment: &Environment) -> bool {
    // Some platforms set it to `{}` for a job of one host. A broken one is reported by `read`.
    let is_empty = |config: TfConfig| config.cluster.jobs().values().all(Vec::is_empty);
    environment.get(VARIABLE).is_some_and(|text| !TfConfig::from_json(text).is_ok_and(is_empty))
}

pub fn read(environment: &Environment) -> Result<Cluster> {
    let config = TfConfig::from_json(environment.require(VARIABLE)?);
    config.and_then(cluster_of).map_err(within(VARIABLE))
}

/// As in TensorFlow, a task's type must name a job. Only an evaluator is left out, by custom.
fn check_task_type(config: &TfConfig) -> Result<()> {
    let jobs = config.cluster.jobs();
    match config.task.job.as_deref() {
        Some(job) if !(jobs.is_empty() || jobs.contains_key(job) || job == "evaluator") => {
            let names: Vec<_> = jobs.keys().map(|name| quoted(name)).collect();
            Err(Error::invalid(format!(
                "the task's type {} names no job of the cluster. Change it to one of {}, or to \
                 \"evaluator\"",
                quoted(job),
                names.join(", ")
            )))
        }
        _ => Ok(()),
    }
}

fn cluster_of(config: TfConfig) -> Result<Cluster> {
    let host_of = |address| parse_endpoint(address, 0).map(|(host, _)| host);
    let order = |job: &str| TRAINING_JOBS.iter().position(|&name| name == job);
    let mut jobs: Vec<_> = config.cluster.jobs().iter().filter(|job| !job.1.is_empty()).collect();
    jobs.sort_by_key(|(job, _)| order(job).unwrap_or(TRAINING_JOBS.len()));
    let all_train = jobs.iter().all(|(job, _)| order(job).is_none());

    let mut hosts = Vec::new();
    for (job, addresses) in jobs {
        for address in addresses {
            let trains = all_train || order(job).is_some();
            hosts.push(Host { name: host_of(address)?, group: Some(job.clone()), trains });
        }
    }
    let tasks = hosts.len();
    keep_first_of_each(&mut hosts);

    check_task_type(&config)?;
    let here = match &config.task {
        Task { job: Some(job), index: Some(index) } if config.cluster.jobs().contains_key(job) => {
            Some(host_of(config.cluster.address(job, *index)?)?)
        }
        _ => None,
    };
    Ok(Cluster {
        read_from: vec![VARIABLE.into()],
        this_host: hosts.iter().position(|host| Some(&host.name) == here.as_ref()),
        several_per_host: tasks > hosts.len(),
        hosts,
        unnamed_hosts: 0,
        config,
    })
}
