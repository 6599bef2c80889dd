//! How to find a model, start it, and ask how it is doing.

use std::ffi::OsString;
use std::time::Duration;

use potluck_core::Result;
use potluck_core::batching::Options;
use potluck_core::retrier::Retrier;
use potluck_link::{Address, RuntimeDir};

use crate::Status;
use crate::protocol::{KIND, Reply, Request, VERSION};

/// Everything that a client needs to find a model, or to start it.
pub struct Model {
    pub name: String,
    pub address: Address,
    /// What [`Host::recipe`](crate::Host::recipe) returns.
    pub recipe: Box<dyn AsRef<[u8]> + Send + Sync>,
    /// Starts a [`Host`](crate::Host) in the background, and exits.
    pub command: Vec<OsString>,
    pub options: Options,
    pub retrier: Retrier,
    /// How long the model's process may ignore pings before it is replaced.
    pub patience: Duration,
}

/// Where a model listens. Fingerprints must be equal only for models that give the same answers.
pub fn address(name: &str, fingerprint: &[u8]) -> Address {
    Address::new(&RuntimeDir::default_path(), KIND, VERSION, name, fingerprint)
}

/// Asks a model for its status. The result is `None` if no model is running there.
pub fn status(address: &Address) -> Result<Option<Status>> {
    match address.ask("a model's process", &Request::Status, Address::PATIENCE)? {
        Some(Reply::Status(Some(status))) => Ok(Some(*status)),
        _ => Ok(None),
    }
}

/// Asks every model in the directory.
pub fn statuses(directory: &RuntimeDir) -> Vec<Result<Status>> {
    Address::all(directory, KIND, VERSION).iter().filter_map(|at| status(at).transpose()).collect()
}
