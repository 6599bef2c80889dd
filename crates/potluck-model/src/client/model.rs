use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use potluck_core::Result;
use potluck_core::batching::Options;
use potluck_core::retrier::Retrier;
use potluck_link::{Address, Connection, RuntimeDir};

use crate::Status;
use crate::protocol::KIND;

/// Everything that a client needs to find a model, or to start it.
pub struct Model {
    pub name: String,
    /// Equal only for models that give the same answers.
    pub fingerprint: Vec<u8>,
    /// What [`Host::recipe`](crate::Host::recipe) returns.
    pub recipe: Box<dyn AsRef<[u8]> + Send + Sync>,
    /// Starts a [`Host`](crate::Host) in the background, and exits.
    pub command: Vec<OsString>,
    pub directory: PathBuf,
    pub options: Options,
    pub retrier: Retrier,
    /// How long the model's process may ignore pings before it is replaced.
    pub patience: Duration,
}

impl Model {
    pub(crate) fn address(&self) -> Address {
        // Another version of Potluck gets a process of its own, not an error.
        let variant = [&crate::protocol::VERSION.greeting()[..], &self.fingerprint].concat();
        Address::new(KIND, &self.name, &variant)
    }

    pub(crate) fn connect_or_start(&self) -> Result<Connection> {
        RuntimeDir::at(&self.directory, true)?.connect_or_start(&self.address(), &self.command)
    }

    /// `None` if the model is not running.
    pub fn status(&self) -> Result<Option<Status>> {
        crate::status::ask(&RuntimeDir::at(&self.directory, true)?, &self.address())
    }

    /// Whether a different model is running under the same name.
    pub fn has_namesake(&self) -> bool {
        let Ok(directory) = RuntimeDir::at(&self.directory, false) else { return false };
        let own = self.address();
        let is_live = |other: &Address| matches!(directory.connect(other), Ok(Some(_)));
        directory.addresses().iter().any(|other| own.is_namesake(other) && is_live(other))
    }
}
