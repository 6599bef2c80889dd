use std::ffi::OsString;
use std::time::Duration;

use potluck_core::batching::Options;
use potluck_core::retrier::Retrier;
use potluck_link::{Address, RuntimeDir};

use crate::protocol::{KIND, VERSION};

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
