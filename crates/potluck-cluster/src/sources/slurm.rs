//! Reads a Slurm job. The cluster has one task for each of Slurm's, or one for each of torchrun's
//! workers when torchrun runs inside a Slurm task.

use std::collections::HashMap;
use std::iter::repeat_n;

use potluck_core::{Error, Result};

use super::torchrun;
use crate::cluster::{keep_first_of_each, workers};
use crate::environment::{number, within};
use crate::{Cluster, Environment, Host, MAX_TASKS, expand_node_list, quoted};

const NODE_LISTS: [&str; 3] = ["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"];
const TASK_COUNTS: [&str; 2] = ["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"];

pub fn is_in(environment: &Environment) -> bool {
    environment.first_of(&NODE_LISTS).is_some()
}

pub fn read(environment: &Environment, port: u16) -> Result<Cluster> {
    let list = environment.first_of(&NODE_LISTS).unwrap_or(NODE_LISTS[1]);
    let names = expand_node_list(environment.require(list)?).map_err(within(list))?;
    let hosts = names.iter().map(|name| Host::new(name, None));
    let mut hosts: Vec<_> = hosts.collect::<Result<_>>().map_err(within(list))?;
    keep_first_of_each(&mut hosts);

    let counts = environment.first_of(&TASK_COUNTS).unwrap_or(TASK_COUNTS[1]);
    let counts = environment.parse(counts, |text| tasks_per_node(text, hosts.len()))?;
    let counts = counts.unwrap_or_else(|| vec![1; hosts.len()]);

    // The node list and the task counts of a heterogeneous step are sorted by name, while Slurm
    // numbers its nodes and tasks one component after another.
    let order = heterogeneous_order(environment)?;
    let mut nodes: Vec<_> = hosts.into_iter().zip(counts).collect();
    nodes.sort_by_key(|(host, _)| order.get(&host.name).copied().unwrap_or(usize::MAX));
    let (hosts, mut counts): (Vec<_>, Vec<_>) = nodes.into_iter().unzip();

    let position = |name: &str| hosts.iter().position(|host| host.name.eq_ignore_ascii_case(name));
    let this_host = (environment.get("SLURMD_NODENAME").and_then(position))
        .or(environment.number("SLURM_NODEID")?.filter(|&at| at < hosts.len()))
        .or_else(|| position(environment.hostname.split('.').next()?));

    // A batch script runs once, however many tasks its allocation has.
    let several_per_host = list == NODE_LISTS[0] && counts.iter().any(|&count| count > 1);

    // SLURM_PROCID follows the hosts only under the default distribution of tasks.
    let mut on_host = environment.number("SLURM_LOCALID")?;
    let mut index = environment.number("SLURM_PROCID")?;
    if let Some(worker) = torchrun::local_worker(environment)? {
        counts.fill(worker.count);
        on_host = Some(worker.rank);
    }
    if let Some(at) = this_host.filter(|_| on_host.is_some() || index.is_none()) {
        index = Some(counts[..at].iter().sum::<usize>() + on_host.unwrap_or(0));
    }
    let config = workers(hosts.iter().zip(counts), port, index)?;
    let read_from = vec![list.into()];
    Ok(Cluster { read_from, hosts, unnamed_hosts: 0, this_host, several_per_host, config })
}

/// The position of each host in a heterogeneous job. Any other job has no entries.
fn heterogeneous_order(environment: &Environment) -> Result<HashMap<String, usize>> {
    let mut order = HashMap::new();
    for component in 0.. {
        // An srun that makes its own allocation sets only the older name, with PACK.
        let lists = ["HET", "PACK"].map(|it| format!("SLURM_JOB_NODELIST_{it}_GROUP_{component}"));
        let Some(list) = environment.first_of(&[&lists[0], &lists[1]]) else { break };
        for name in expand_node_list(environment.require(list)?).map_err(within(list))? {
            let position = order.len();
            order.entry(Host::new(&name, None).map_err(within(list))?.name).or_insert(position);
        }
        if order.len() > MAX_TASKS {
            return Err(Error::invalid(format!(
                "{list}: a job may have at most {MAX_TASKS} hosts"
            )));
        }
    }
    Ok(order)
}

/// Reads `2(x3),1` as 2, 2, 2, 1.
fn tasks_per_node(text: &str, nodes: usize) -> Result<Vec<usize>> {
    let misfit = || Error::invalid(format!("{} does not describe {nodes} nodes", quoted(text)));
    let mut counts = Vec::new();
    for entry in text.split(',') {
        let repeated = entry.trim().strip_suffix(')').and_then(|entry| entry.split_once("(x"));
        let (count, times) = repeated.unwrap_or((entry, "1"));
        counts.extend(repeat_n(number(count)?, number(times)?));
        if counts.len() > nodes {
            return Err(misfit());
        }
    }
    if counts.len() == nodes { Ok(counts) } else { Err(misfit()) }
}
