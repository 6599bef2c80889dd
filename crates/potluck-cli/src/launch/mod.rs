//! `potluck launch`. It becomes torchrun or `potluck lend` by exec, so signals need no forwarding.

mod endpoint;
mod names;
mod options;
mod plan;
mod ports;

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use potluck_cluster::Environment;
use potluck_cluster::rendezvous::{Machine, ThisMachine};
use potluck_core::{Error, Result};

pub use self::options::Options;
use self::plan::Plan;
use crate::output::say;

/// Returns only for a dry run or with an error.
pub fn run(options: &Options, python: &OsStr) -> Result<String> {
    let plan = Plan::new(options, &Environment::current())?;
    if options.dry_run {
        return Ok(format!("# {}\n{}", plan.summary, plan.as_shell(python)));
    }
    say(&plan.summary);
    let resolves = |name: &str| !ThisMachine.lookup(name).is_empty();
    names::wait_for(&plan.names, Duration::from_secs(options.dns_timeout), resolves)?;
    let failure = Command::new(python).args(plan.arguments).envs(plan.variables).exec();
    Err(Error::internal(format!("cannot run {python:?}: {failure}")))
}
