//! torchrun tells its workers how many hosts there are, but names only the first.

use potluck_core::Result;

use crate::cluster::workers;
use crate::environment::within;
use crate::{Cluster, Environment, Host};

/// One of the workers that torchrun started on this host.
pub struct LocalWorker {
    pub rank: usize,
    pub count: usize,
}

pub fn is_in(environment: &Environment) -> bool {
    ["MASTER_ADDR", "RANK", "WORLD_SIZE"].iter().all(|name| environment.get(name).is_some())
}

pub fn local_worker(environment: &Environment) -> Result<Option<LocalWorker>> {
    let both = environment.number("LOCAL_RANK")?.zip(environment.number("LOCAL_WORLD_SIZE")?);
    Ok(both.map(|(rank, count)| LocalWorker { rank, count }))
}

pub fn read(environment: &Environment, port: u16) -> Result<Cluster> {
    let master = environment.require("MASTER_ADDR")?;
    let number = |name| environment.require(name).and(environment.number(name));
    let (rank, world) = (number("RANK")?.unwrap_or(0), number("WORLD_SIZE")?.unwrap_or(1));
    let per_host = environment.number("LOCAL_WORLD_SIZE")?.unwrap_or(1).max(1);
    let count = environment.number("GROUP_WORLD_SIZE")?.unwrap_or(world.div_ceil(per_host));
    // A job of one host has the leader that it has outside torchrun.
    let name = if count > 1 { master } else { "localhost" };
    let host = Host::new(name, None).map_err(within("MASTER_ADDR"))?;
    Ok(Cluster {
        read_from: vec!["MASTER_ADDR".into()],
        config: workers([(&host, per_host)].into_iter(), port, Some(rank))?,
        hosts: vec![host],
        unnamed_hosts: count.saturating_sub(1),
        this_host: Some(environment.number("GROUP_RANK")?.unwrap_or(rank / per_host)),
        several_per_host: per_host > 1,
    })
}
