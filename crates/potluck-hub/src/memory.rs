//! Regions that free themselves.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use potluck_core::{Error, Result};
use potluck_shm::{Region, Regions};

/// Far above any real block, and low enough that one peer cannot take all the addresses.
const MAX_REGION_BYTES: u64 = 1 << 38;

/// Hands out the regions of one arena.
#[derive(Clone, Debug, Default)]
pub struct Memory(Arc<Mutex<Regions>>);

impl Memory {
    pub fn lease(&self, bytes: u64) -> Result<Lease> {
        let region = (bytes <= MAX_REGION_BYTES).then(|| self.regions().allocate(bytes));
        let region =
            region.flatten().ok_or_else(|| Error::invalid(format!("no room for {bytes} bytes")))?;
        Ok(Lease { region, memory: self.clone() })
    }

    pub fn extent(&self) -> u64 {
        self.regions().extent()
    }

    pub fn in_use(&self) -> u64 {
        self.regions().in_use()
    }

    fn regions(&self) -> MutexGuard<'_, Regions> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A region, until it is dropped.
#[derive(Debug)]
pub struct Lease {
    pub region: Region,
    memory: Memory,
}

impl Lease {
    pub fn trim(&mut self, used: u64) {
        self.region = self.memory.regions().trim(self.region, used);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.memory.regions().free(self.region);
    }
}
