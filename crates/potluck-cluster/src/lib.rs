//! Finds the hosts of a job, and the place where they meet.
//!
//! A [`Resolver`] reads a scheduler's own description of the job into a [`Cluster`]. It uses no
//! network: every host works out the same leader from its variables and files alone.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod cluster;
mod environment;
pub mod limits;
mod node_list;
pub mod rendezvous;
mod resolver;
mod sources;
mod spec;

pub use cluster::{Cluster, Host};
pub use environment::Environment;
pub use node_list::expand_node_list;
pub use resolver::{Resolver, Source, detect};
pub use spec::{ClusterSpec, Task, TfConfig};

/// The port of a feed whose endpoint names none.
pub const FEED_PORT: u16 = 29600;
/// The port of a host's first task, where the scheduler assigns none.
pub const TASK_PORT: u16 = 2223;
/// The most hosts, and the most tasks, that a cluster may have.
pub const MAX_TASKS: usize = 1 << 20;
/// The variable that says which hosts train. See [`Cluster::train_on`].
pub const TRAIN_HOSTS: &str = "POTLUCK_TRAIN_HOSTS";
/// The variable that gives the endpoint `auto` another port than [`FEED_PORT`].
pub const AUTO_PORT: &str = "POTLUCK_AUTO_PORT";

/// The port of the endpoint `auto`.
pub fn auto_port(environment: &Environment) -> potluck_core::Result<u16> {
    Ok(environment.port(AUTO_PORT)?.unwrap_or(FEED_PORT))
}

/// Text for a message: quoted, escaped, and cut short if it is long.
fn quoted(text: &str) -> String {
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
