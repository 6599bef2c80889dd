//! The options of `potluck launch`.

use std::ffi::OsString;

#[derive(clap::Args)]
#[command(after_help = "torchrun reads its other options from PET_* variables, such as PET_TEE=3.")]
pub struct Options {
    /// Processes on each training host: a number, gpu, cpu or auto [default: 1]
    #[arg(long, alias = "nproc_per_node", value_name = "N")]
    pub(super) nproc_per_node: Option<String>,
    /// How often torchrun restarts the script after a failure [default: 0]
    #[arg(long, alias = "max_restarts", value_name = "N")]
    pub(super) max_restarts: Option<u32>,
    /// The leader's port for torchrun [default: $MASTER_PORT, the Slurm step's own, or 29500]
    #[arg(long, alias = "master_port", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) master_port: Option<u16>,
    /// The hosts that train: how many, or their names or groups, as in gpu[01-04]
    #[arg(long, value_name = "HOSTS")]
    pub(super) train_hosts: Option<String>,
    /// The function that builds the dataset on the hosts that do not train
    #[arg(long, value_name = "MODULE:FUNCTION", value_parser = function_name)]
    pub(super) lend: Option<String>,
    /// Workers on each lending host
    #[arg(long, value_name = "N", requires = "lend", value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) workers: Option<u32>,
    /// Share feeds between hosts, at auto or HOST[:PORT] [default: auto if any host lends]
    #[arg(long)]
    pub(super) endpoint: Option<String>,
    /// How long to wait for the hosts' names to resolve
    #[arg(long, value_name = "SECONDS", default_value_t = 900)]
    pub(super) dns_timeout: u64,
    /// Run SCRIPT as a module, as python -m does
    #[arg(short, long)]
    pub(super) module: bool,
    /// Print what this host would run, and stop
    #[arg(long)]
    pub(super) dry_run: bool,
    /// The training script, and then its own arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub(super) script: Vec<OsString>,
}

fn function_name(text: &str) -> Result<String, &'static str> {
    match text.trim().split_once(':') {
        Some((module, function)) if !module.is_empty() && !function.is_empty() => {
            Ok(text.trim().into())
        }
        _ => Err("the form is MODULE:FUNCTION, such as data:build"),
    }
}
