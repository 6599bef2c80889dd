//! The store behind `potluck.cache`, which all of a user's processes share.
//!
//! - Many entries share a file, a *pack*, which has one writer at a time and is only appended to.
//! - An entry is found only once its writer has published it, and it has a checksum. So it is whole
//!   or it is a miss, whenever its writer or the machine died.
//! - Published bytes never change, and packs are deleted whole. So a mapping stays good for ever.
//! - A writer lengthens its pack before it fills it, so the files' lengths say how much of the
//!   limit is taken. No count is kept that could drift.
//! - No call waits for another process. Locks are only ever tried.

mod catalog;
mod directory;
pub mod entry;
mod eviction;
mod job;
mod ledger;
mod listing;
mod memory;
pub mod pack;
mod period;
mod read_counts;
mod reading;
mod room;
mod stamp;
mod store;
mod usage;

use std::time::SystemTime;

pub use directory::default_directory;
pub use job::JobCounters;
pub use ledger::Totals;
pub use listing::{About, Function};
pub use memory::EntryMemory;
pub use read_counts::ReadCounts;
pub use reading::{Access, Found};
pub use stamp::{FileState, Stamp, State};
pub use store::{DEFAULT_LIMIT, Store, Summary, Unpublished};

/// Names an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    /// The digest of the function and its settings, which names the entry's folder. Its low 32
    /// bits are the same under all settings.
    pub function: u128,
    /// The digest of the call.
    pub call: u128,
}

impl Key {
    /// The half of the call's digest that an index holds.
    fn hash(self) -> u64 {
        self.call as u64
    }

    /// The other half seeds the checksum, so the whole key is checked without being stored.
    fn seed(self) -> u64 {
        (self.call >> 64) as u64
    }
}

/// All times in this crate are nanoseconds since 1970, because files carry them too.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64)
}

const SECOND: u64 = 1_000_000_000;

fn damaged() -> std::io::Error {
    std::io::ErrorKind::InvalidData.into()
}

/// What a lock guards here stays valid if a thread panics while it holds the lock.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
