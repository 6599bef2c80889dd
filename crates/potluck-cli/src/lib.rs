//! The `potluck` command.

mod cluster;
mod launch;
mod model_status;
mod status;

use std::ffi::{OsStr, OsString};
use std::io::Write;

use clap::{Parser, Subcommand};

/// A data loader that lets training jobs pool their workers.
#[derive(Parser)]
#[command(name = "potluck", bin_name = "potluck", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a small sweep with separate loaders and then shared, and compare the two
    // Python runs it. It is here for `--help`.
    Demo,
    /// Show this user's feeds and shared models on this host
    Status {
        /// Print JSON instead of tables
        #[arg(long)]
        json: bool,
    },
    /// Show the hosts of the job that this runs in, and where they were found
    Cluster(cluster::Options),
    /// Run a script under torchrun on a job's training hosts, and lend the other hosts
    Launch(launch::Options),
}

/// Runs the command line, whose first word is the program, and returns the exit status.
/// `python` is the interpreter that has the package.
pub fn run(arguments: Vec<OsString>, python: &OsStr) -> u8 {
    let outcome = match Arguments::try_parse_from(arguments) {
        Ok(Arguments { command: Command::Status { json } }) => status::report(json),
        Ok(Arguments { command: Command::Cluster(options) }) => cluster::report(&options),
        Ok(Arguments { command: Command::Launch(options) }) => launch::run(&options, python),
        Ok(Arguments { command: Command::Demo }) => {
            Err(potluck_core::Error::invalid("type `potluck demo`"))
        }
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    // A reader that has gone, such as `head`, is no failure.
    let _ = match &outcome {
        Ok(text) => writeln!(std::io::stdout(), "{text}"),
        Err(error) => writeln!(std::io::stderr(), "potluck: {error}"),
    };
    outcome.is_err().into()
}
