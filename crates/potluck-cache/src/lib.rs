//! The store behind `potluck.cache`: one file for each entry, shared by all of a user's processes.
//!
//! - An entry is written under a temporary name and then renamed, and it has a checksum. So it is
//!   whole or it is a miss, whenever its writer or the machine died.
//! - The ledger's count of bytes may be too high but is never too low, so the limit holds. A sweep
//!   of the directory counts it afresh.
//! - No call waits for another process. Locks are only ever tried.

mod directory;
pub mod entry;
mod job;
mod ledger;
mod policy;
mod stamp;
mod store;
mod sweep;

use std::time::SystemTime;

pub use directory::default_directory;
pub use job::JobCounters;
pub use ledger::Totals;
pub use stamp::{FileState, Stamp};
pub use store::{DEFAULT_LIMIT, Found, Function, Store, Summary};

/// Names an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Key {
    /// The digest of the function and its settings.
    pub function: u128,
    /// The digest of the arguments.
    pub arguments: u128,
}

impl Key {
    fn hash(self) -> u64 {
        (self.function ^ self.arguments) as u64
    }
}

/// All times in this crate are nanoseconds since 1970, because files carry them too.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64)
}

const SECOND: u64 = 1_000_000_000;
