//! The `potluck` command.

mod cache;
mod cluster;
mod doctor;
mod launch;
mod metrics;
mod model_status;
mod neighbours;
mod output;
mod rates;
mod snapshot;
mod status;
mod top;

use std::ffi::{OsStr, OsString};

use clap::{Parser, Subcommand};

use crate::output::{print, say};

/// A data loader that lets training jobs pool their workers.
#[derive(Parser)]
#[command(name = "potluck", bin_name = "potluck", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train on JPEGs with and without Potluck, alone and as a sweep, and compare
    // Python runs it. It is here for `--help`.
    Demo,
    /// Run an unchanged script with Potluck in place of torch's DataLoader
    // Python runs it too.
    Run,
    /// Show this user's feeds and shared models on this host
    Status {
        /// Print JSON instead of tables
        #[arg(long)]
        json: bool,
    },
    /// Watch the feeds, their trainers and the shared models, live
    Top,
    /// Say whether running jobs wait for their input, and what would help
    Doctor(doctor::Options),
    /// Serve Prometheus metrics of this user's feeds and shared models
    Metrics(metrics::Options),
    /// List or clear what potluck.cache has stored
    Cache(cache::Options),
    /// Show the hosts of the job that this runs in, and where they were found
    Cluster(cluster::Options),
    /// Run a script under torchrun on a job's training hosts, and lend the other hosts
    Launch(launch::Options),
    /// Add this host's cores to a feed on another
    // Python runs it too.
    Lend,
}

/// Runs the command line, whose first word is the program, and returns the exit status.
/// `python` is the interpreter that has the package, and `images` asks it which kernels are native.
pub fn run(arguments: Vec<OsString>, python: &OsStr, images: fn() -> Vec<String>) -> u8 {
    let command = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => arguments.command,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let outcome = match command {
        Command::Status { json } => status::report(json).map(print),
        Command::Top => top::run(),
        Command::Doctor(options) => doctor::report(&options, &images()).map(print),
        Command::Metrics(options) => metrics::serve(&options),
        Command::Cache(options) => cache::run(options).map(print),
        Command::Cluster(options) => cluster::report(&options).map(print),
        Command::Launch(options) => launch::run(&options, python).map(print),
        Command::Demo | Command::Run | Command::Lend => {
            Err(potluck_core::Error::invalid("the command must be the first word"))
        }
    };
    outcome.inspect_err(|error| say(&error.message)).is_err().into()
}
