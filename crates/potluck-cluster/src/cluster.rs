use std::collections::{BTreeMap, HashSet};

use potluck_core::{Error, Result};
use serde::Serialize;

use crate::environment::number;
use crate::rendezvous::{format_endpoint, parse_host};
use crate::{ClusterSpec, MAX_TASKS, Task, TfConfig, expand_node_list, quoted};

/// One machine or container of a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Host {
    /// The name or address by which the others reach it.
    pub name: String,
    /// Its SageMaker instance group, JobSet job or `TF_CONFIG` job.
    pub group: Option<String>,
    /// Whether it runs the training script. The other hosts can lend their cores.
    pub trains: bool,
}

impl Host {
    pub(crate) fn new(name: &str, group: Option<&str>) -> Result<Self> {
        Ok(Self { name: parse_host(name)?, group: group.map(Into::into), trains: true })
    }
}

/// What a [`Resolver`](crate::Resolver) found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    /// The variables and files that the hosts came from.
    pub read_from: Vec<String>,
    /// The hosts whose names are known, in the same order on every host.
    pub hosts: Vec<Host>,
    /// How many more hosts the job has. torchrun names only its first.
    pub unnamed_hosts: usize,
    /// This host's position among all hosts, the unnamed ones last.
    pub this_host: Option<usize>,
    /// Whether the scheduler started this command several times on a host.
    pub several_per_host: bool,
    /// The tasks on the named hosts, and this process's place among them.
    pub config: TfConfig,
}

impl Cluster {
    /// One job, `worker`, with one task on each host.
    pub(crate) fn of_hosts(
        read_from: &[&str],
        hosts: Vec<Host>,
        this_host: Option<usize>,
        port: u16,
    ) -> Result<Self> {
        let config = workers(hosts.iter().map(|host| (host, 1)), port, this_host)?;
        let read_from = read_from.iter().map(|&place| place.into()).collect();
        Ok(Self { read_from, hosts, unnamed_hosts: 0, this_host, several_per_host: false, config })
    }

    /// The first host that trains.
    pub fn leader(&self) -> Result<&str> {
        let leader = self.hosts.iter().find(|host| host.trains).map(|host| host.name.as_str());
        leader.ok_or_else(|| {
            Error::invalid(format!("no host that trains is in {}", self.read_from.join(", ")))
        })
    }

    /// Chooses the hosts that train. `choice` is a number, for that many from the front, or a
    /// node list whose names are hosts, with or without their domain, or groups.
    pub fn train_on(&mut self, choice: &str) -> Result<()> {
        if self.unnamed_hosts > 0 {
            let read_from = self.read_from.join(", ");
            return Err(Error::invalid(format!("not every host is named in {read_from}")));
        }
        if choice.trim().bytes().all(|byte| byte.is_ascii_digit()) {
            let (count, all) = (number(choice)?, self.hosts.len());
            if !(1..=all).contains(&count) {
                return Err(Error::invalid(format!(
                    "{count} hosts cannot train in a job of {all}"
                )));
            }
            self.hosts.iter_mut().enumerate().for_each(|(at, host)| host.trains = at < count);
            return Ok(());
        }
        self.train_on_names(&expand_node_list(choice)?)
    }

    pub(crate) fn train_on_names(&mut self, names: &[String]) -> Result<()> {
        if names.is_empty() {
            return Err(Error::invalid("no host or group is named"));
        }
        let aliases = |host: &Host| {
            let names = [Some(&*host.name), host.name.split('.').next(), host.group.as_deref()];
            names.map(|name| name.map(str::to_lowercase)).into_iter().flatten()
        };
        let known: HashSet<_> = self.hosts.iter().flat_map(aliases).collect();
        if let Some(name) = names.iter().find(|name| !known.contains(&name.to_lowercase())) {
            return Err(Error::invalid(format!("the job has no host or group {}", quoted(name))));
        }
        let chosen: HashSet<_> = names.iter().map(|name| name.to_lowercase()).collect();
        for host in &mut self.hosts {
            host.trains = aliases(host).any(|alias| chosen.contains(&alias));
        }
        Ok(())
    }

    /// Adds the hosts and tasks of `other` after these. This process keeps its task if it has
    /// one, and otherwise has the one from `other`, at its new index.
    pub fn union(mut self, other: Self) -> Self {
        if let (None, Task { job: Some(job), index: Some(index) }) =
            (self.config.task.index, other.config.task)
        {
            let before = self.config.cluster.jobs().get(&job).map_or(0, Vec::len);
            self.config.task = Task { job: Some(job), index: Some(index.saturating_add(before)) };
        }
        self.config.cluster.append(other.config.cluster);
        self.config.rpc_layer = self.config.rpc_layer.or(other.config.rpc_layer);

        let here = self.this_host.and_then(|at| self.hosts.get(at));
        let here = here.or_else(|| other.hosts.get(other.this_host?)).map(|host| host.name.clone());
        self.hosts.extend(other.hosts);
        keep_first_of_each(&mut self.hosts);
        self.this_host = self.hosts.iter().position(|host| Some(&host.name) == here.as_ref());
        self.unnamed_hosts += other.unnamed_hosts;
        self.several_per_host |= other.several_per_host;
        self.read_from.extend(other.read_from);
        self
    }
}

pub(crate) fn keep_first_of_each(hosts: &mut Vec<Host>) {
    let mut seen = HashSet::new();
    hosts.retain(|host| seen.insert(host.name.clone()));
}

/// One job, `worker`, with so many tasks on each host, on ports that count up from `port`.
pub(crate) fn workers<'a>(
    tasks: impl Iterator<Item = (&'a Host, usize)>,
    port: u16,
    index: Option<usize>,
) -> Result<TfConfig> {
    let mut addresses = Vec::new();
    for (host, count) in tasks {
        if addresses.len() + count > MAX_TASKS {
            return Err(Error::invalid(format!("a job may have at most {MAX_TASKS} tasks")));
        }
        if count > (port..=u16::MAX).len() {
            return Err(Error::invalid(format!("{count} tasks do not fit after the port {port}")));
        }
        let ports = (port..=u16::MAX).take(count);
        addresses.extend(ports.map(|port| format_endpoint(&host.name, port)));
    }
    let task = Task { job: Some("worker".into()), index: index.filter(|&at| at < addresses.len()) };
    let cluster = ClusterSpec::try_from(BTreeMap::from([("worker".into(), addresses)]))?;
    Ok(TfConfig { cluster, task, rpc_layer: None })
}
