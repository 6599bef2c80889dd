//! The leader's ports. Every host must work out the same ones without asking the others.

use potluck_cluster::{AUTO_PORT, Environment, auto_port};
use potluck_core::{Error, Result};

const TORCHRUN_PORT: u16 = 29500;
/// Slurm's steps get their ports from here up, below the usual ports of torchrun and of feeds and
/// below those that the kernel hands out.
const FIRST_STEP_PORT: u16 = 20_000;
/// A prime, so that equal steps of two jobs get the same pair only if their ids are this far apart.
const PORT_PAIRS: u64 = 4493;
/// Up to this many steps of up to this many consecutive jobs all get different pairs.
const STEPS_PER_JOB: u64 = 67;

/// The port of torchrun's rendezvous.
pub fn for_torchrun(environment: &Environment) -> Result<u16> {
    for name in ["PET_MASTER_PORT", "MASTER_PORT"] {
        if let Some(port) = environment.port(name)? {
            return Ok(port);
        }
    }
    Ok(of_slurm_step(environment)?.unwrap_or(TORCHRUN_PORT))
}

/// The port at which this run's lending hosts find its feeds.
pub fn for_lenders(environment: &Environment) -> Result<u16> {
    match of_slurm_step(environment)? {
        Some(port) if environment.get(AUTO_PORT).is_none() => Ok(port + 1),
        _ => auto_port(environment),
    }
}

/// The first of two ports that belong to this step. Slurm puts several jobs, and several steps of
/// one job, on the same nodes. The other schedulers give each job a network of its own.
fn of_slurm_step(environment: &Environment) -> Result<Option<u16>> {
    let id = |name: &str| {
        let parse = |text: &str| {
            let id = text.parse::<u64>().map(|id| id % PORT_PAIRS);
            id.map_err(|_| Error::invalid(format!("{name} is {text:?}, not a number")))
        };
        environment.get(name).map(parse).transpose()
    };
    let Some(job) = id("SLURM_JOB_ID")? else { return Ok(None) };
    let pair = (job * STEPS_PER_JOB + id("SLURM_STEP_ID")?.unwrap_or(0)) % PORT_PAIRS;
    Ok(Some(FIRST_STEP_PORT + 2 * pair as u16))
}
