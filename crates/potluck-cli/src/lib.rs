//! The `potluck` command.

mod model_status;
mod status;

use std::ffi::OsString;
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
}

/// Runs the command line, whose first word is the program, and returns the exit status.
pub fn run(arguments: Vec<OsString>) -> u8 {
    let outcome = match Arguments::try_parse_from(arguments) {
        Ok(Arguments { command: Command::Status { json } }) => status::report(json),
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
